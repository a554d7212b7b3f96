/* Block reads, from cl_intel_subgroups and cl_intel_subgroups_short. */

#define dn_block_read_u32x4(p) intel_sub_group_block_read4((const global uint *)(p))
#define dn_block_read_u32x8(p) intel_sub_group_block_read8((const global uint *)(p))
#define dn_block_read_u16x8(p) intel_sub_group_block_read_us8((const global ushort *)(p))

/* 32 bytes that lie so many bytes from `base`, and are aligned to 4. An offset from a kernel's
   argument, unlike a pointer that moves, lets the compiler keep to 32-bit addresses. */
#define dn_read_row(base, bytes) vload8(0, (const global int *)((const global char *)(base) + (bytes)))
#define dn_low_address(p) ((int)(size_t)(p))
