/* The instructions of AVX-512 BF16. Both take subnormals for zero, and round to nearest even.

   No form of OpenCL C compiles to them, so this names the compiler's own functions, with their
   signatures in Clang 22 and 23. `_runtime/isa.py` finds out whether that is safe. */

#define DN_BF16(N, HALVES, BITS) \
    typedef __bf16 dn_bf16_pairs##N __attribute__((ext_vector_type(HALVES))); \
    typedef __bf16 dn_bf16_lanes##N __attribute__((ext_vector_type(N))); \
    float##N dn_vdpbf16ps##N(float##N, dn_bf16_pairs##N, dn_bf16_pairs##N) \
        __asm("llvm.x86.avx512bf16.dpbf16ps." #BITS); \
    dn_bf16_lanes##N dn_vcvtneps2bf16##N(float##N) \
        __asm("llvm.x86.avx512bf16.cvtneps2bf16." #BITS); \
    /* Adds to each lane the two products of its halves in `a` and `b`. */ \
    static inline float##N __attribute__((overloadable)) \
    dn_bf16_dot(float##N a, float##N b, float##N sums) { \
        return dn_vdpbf16ps##N( \
            sums, __builtin_astype(a, dn_bf16_pairs##N), __builtin_astype(b, dn_bf16_pairs##N)); \
    } \
    static inline ushort##N __attribute__((overloadable)) dn_bf16_round(float##N x) { \
        return __builtin_astype(dn_vcvtneps2bf16##N(x), ushort##N); \
    }

DN_BF16(8, 16, 256)
DN_BF16(16, 32, 512)
