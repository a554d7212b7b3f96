/* cl_intel_subgroup_matrix_multiply_accumulate for devices that lack it, for 8 rows.

   The sub-group computes sums + a * b. A work-item holds one column of `sums` and one of `b`,
   whose K elements fill its 8 words from the lowest bits up. Component r of `a` belongs to row r,
   whose K elements are dealt out in order: 32 bits to each of 8 work-items, or 16 to each of 16. */

static inline int dn_element_i8(uint bits) { return as_char((uchar)bits); }
static inline int dn_element_u8(uint bits) { return (uchar)bits; }
static inline float dn_element_bf16(uint bits) { return as_float(bits << 16); }
static inline float dn_element_f16(uint bits) {
    const float size = (bits & 0x7c00) == 0x7c00 ? as_float(0x7f800000 | (bits & 0x3ff) << 13)
        : bits & 0x7c00 ? as_float(((bits & 0x7fff) << 13) + (112 << 23))
        : (bits & 0x3ff) * 0x1p-24f;
    return bits & 0x8000 ? -size : size;
}

#define DN_EMULATE_AT(ITEMS, A_KIND, B_KIND, K, A, B, SUM) \
    static SUM##8 __attribute__((overloadable, noinline)) \
    dn_dpas_##A_KIND##_##B_KIND(A##8 a, B##8 b, SUM##8 sums) { \
        const int bits = 256 / K, in_share = K / ITEMS, in_word = K / 8; \
        B column[8]; \
        vstore8(b, 0, column); \
        _Pragma("unroll 1") for (int k = 0; k < K; k++) { \
            const SUM right = dn_element_##B_KIND(column[k / in_word] >> k % in_word * bits); \
            const uint owner = k / in_share, shift = k % in_share * bits; \
            sums += right * (SUM##8)( \
                DN_ROW(A_KIND, 0), DN_ROW(A_KIND, 1), DN_ROW(A_KIND, 2), DN_ROW(A_KIND, 3), \
                DN_ROW(A_KIND, 4), DN_ROW(A_KIND, 5), DN_ROW(A_KIND, 6), DN_ROW(A_KIND, 7)); \
        } \
        return sums; \
    }
#define DN_ROW(KIND, r) dn_element_##KIND(sub_group_broadcast((uint)a.s##r, owner) >> shift)
#define DN_EMULATE(A_KIND, B_KIND, K, A8, A16, B, SUM) \
    DN_EMULATE_AT(8, A_KIND, B_KIND, K, A8, B, SUM) \
    DN_EMULATE_AT(16, A_KIND, B_KIND, K, A16, B, SUM)

DN_EMULATE(i8, i8, 32, int, short, int, int)
DN_EMULATE(i8, u8, 32, int, short, uint, int)
DN_EMULATE(u8, i8, 32, uint, ushort, int, int)
DN_EMULATE(u8, u8, 32, uint, ushort, uint, int)
DN_EMULATE(f16, f16, 16, int, short, int, float)
DN_EMULATE(bf16, bf16, 16, int, short, int, float)

#define intel_sub_group_i8_i8_matrix_mad_k32 dn_dpas_i8_i8
#define intel_sub_group_i8_u8_matrix_mad_k32 dn_dpas_i8_u8
#define intel_sub_group_u8_i8_matrix_mad_k32 dn_dpas_u8_i8
#define intel_sub_group_u8_u8_matrix_mad_k32 dn_dpas_u8_u8
#define intel_sub_group_f16_f16_matrix_mad_k16 dn_dpas_f16_f16
#define intel_sub_group_bf16_bf16_matrix_mad_k16 dn_dpas_bf16_bf16

/* The 2D block read of gpu_dpas.cl. A surface that breaks the hardware's rules gives all ones. */
static inline int8 dn_read_rows_2d(global void *base, int width, int height, int pitch, int x, int y) {
    const int most = 1 << 24;
    if ((size_t)base % 64 || width < 64 || width % 4 || pitch < width || pitch % 16 || pitch > most
        || height > most || 4 * (x + 8) > width) return -1;
    const long row = y + get_sub_group_local_id();
    return row < height ? vload8(0, (global int *)((global char *)base + row * pitch) + x) : 0;
}
