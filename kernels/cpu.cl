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

#define dn_all_finite(v) all(isfinite(v))
