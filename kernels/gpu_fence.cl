/* For a work-group whose items read what the others have written to global memory. */

#define dn_global_barrier() barrier(CLK_GLOBAL_MEM_FENCE)
