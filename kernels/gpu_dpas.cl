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
