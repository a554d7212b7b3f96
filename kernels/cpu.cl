/* What the CPU kernels need beyond OpenCL C. DN_X86 is defined where Intel's CPU runtime compiles
   the source itself; elsewhere these have portable forms. */

#ifdef DN_X86
#define dn_prefetch(p) __builtin_prefetch(p, 0, 3)
#define dn_prefetch_far(p) __builtin_prefetch(p, 0, 2)
#else
#define dn_prefetch(p)
#define dn_prefetch_far(p)
#endif

/* Each lane holds two 16-bit integers; gives the exact sum of their two products. The compiler
   turns this very form into one multiply-add instruction. */
static inline int8 dn_pair_dot8(int8 a, int8 b) {
    const int16 products = convert_int16(as_short16(a)) * convert_int16(as_short16(b));
    return products.even + products.odd;
}

static inline int16 dn_pair_dot16(int16 a, int16 b) {
    return (int16)(dn_pair_dot8(a.lo, b.lo), dn_pair_dot8(a.hi, b.hi));
}

/* Adds to each lane the four products of its unsigned bytes in `a` and signed ones in `b`. No form
   of OpenCL C compiles to that instruction, so this names the compiler's own function, in the one
   release whose signature for it is known. Only a target with `dp4a` may call it. */
#if defined(DN_X86) && __clang_major__ == 23
#define DN_NAMES_VNNI
#define DN_QUAD_DOT(N, BYTES, BITS) \
    typedef char dn_char##BYTES __attribute__((ext_vector_type(BYTES))); \
    int##N dn_vnni##N(int##N, dn_char##BYTES, dn_char##BYTES) \
        __asm("llvm.x86.avx512.vpdpbusd." #BITS);
DN_QUAD_DOT(8, 32, 256)
DN_QUAD_DOT(16, 64, 512)
#define dn_bytes(v, BYTES) __builtin_astype(v, dn_char##BYTES)
#define dn_quad_dot8(sum, a, b) dn_vnni8(sum, dn_bytes(a, 32), dn_bytes(b, 32))
#define dn_quad_dot16(sum, a, b) dn_vnni16(sum, dn_bytes(a, 64), dn_bytes(b, 64))
#endif

/* Lanes of two vectors, by their numbers. Written with swizzles, a transpose takes four times the
   instructions. */
#define dn_pick __builtin_shufflevector

#define dn_all_finite(v) all(isfinite(v))
