/* The matrix instructions of cl_intel_subgroup_matrix_multiply_accumulate, for 8 rows.
   Some compilers have them, but declare them only on request. */

#define DN_DPAS(NAME, A8, A16, B, SUM) \
    SUM __attribute__((overloadable)) NAME(A8 a, B b, SUM sums); \
    SUM __attribute__((overloadable)) NAME(A16 a, B b, SUM sums);

DN_DPAS(intel_sub_group_i8_i8_matrix_mad_k32, int8, short8, int8, int8)
DN_DPAS(intel_sub_group_i8_u8_matrix_mad_k32, int8, short8, uint8, int8)
DN_DPAS(intel_sub_group_u8_i8_matrix_mad_k32, uint8, ushort8, int8, int8)
DN_DPAS(intel_sub_group_u8_u8_matrix_mad_k32, uint8, ushort8, uint8, int8)
DN_DPAS(intel_sub_group_f16_f16_matrix_mad_k16, int8, short8, int8, float8)
DN_DPAS(intel_sub_group_bf16_bf16_matrix_mad_k16, int8, short8, int8, float8)

/* A transposing 2D block read, for sub-groups of 16: work-item i gets the words from x on of row
   y + i, or zeros past the last row. Width and pitch count bytes. Compilers that are older than
   the extension have the instruction under their own name. */
#ifdef cl_intel_subgroup_2d_block_io
static inline int8 dn_read_rows_2d(global void *base, int width, int height, int pitch, int x, int y) {
    uint words[8];
    intel_sub_group_2d_block_read_transpose_32b_16r8x1c(base, width, height, pitch, (int2)(x, y), words);
    return as_int8(vload8(0, words));
}
#else
uint8 __builtin_IB_subgroup_block_read_flat_transpose_u32_k8(long, int, int, int, int2);
#define dn_read_rows_2d(base, width, height, pitch, x, y) \
    as_int8(__builtin_IB_subgroup_block_read_flat_transpose_u32_k8( \
        (long)(base), (width) - 1, (height) - 1, (pitch) - 1, (int2)((int)(x), (int)(y))))
#endif
