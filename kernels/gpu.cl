/* What every GPU kernel uses. This is OpenCL C 1.2 with no extensions. */

#define dn_group_id() ((int)get_group_id(0))
#define dn_local_id() ((int)get_local_id(0))
#define dn_global_id() ((int)get_global_id(0))
#define dn_global_size() ((int)get_global_size(0))
#define dn_barrier() barrier(CLK_LOCAL_MEM_FENCE)

#define dn_load_aligned_f32x4(p) (*(const global float4 *)(p))
#define dn_load_aligned_s32x4(p) (*(const global int4 *)(p))
#define dn_load_aligned_f64x4(p) (*(const global double4 *)(p))

/* x / d for x >= 0, given the multiplier and the shift that the host derives from d. */
static inline int dn_divide_s32(uint x, uint magic, uint shift) {
    return (mul_hi(x, magic) + x) >> shift;
}
static inline long dn_divide_s64(ulong x, ulong magic, ulong shift) {
    return (mul_hi(x, magic) + x) >> shift;
}
