/* Block reads, from cl_intel_subgroups and cl_intel_subgroups_short. */

#define dn_block_read_u32x4(p) intel_sub_group_block_read4((const global uint *)(p))
#define dn_block_read_u32x8(p) intel_sub_group_block_read8((const global uint *)(p))
#define dn_block_read_u16x8(p) intel_sub_group_block_read_us8((const global ushort *)(p))
