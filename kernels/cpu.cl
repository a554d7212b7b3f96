/* What the CPU kernels need beyond OpenCL C. DN_X86 is defined where Intel's CPU runtime compiles
   the source itself; elsewhere these have portable forms. */

#ifdef DN_X86
#define dn_prefetch(p) __builtin_prefetch(p, 0, 3)
#define dn_prefetch_far(p) __builtin_prefetch(p, 0, 2)
#else
#define dn_prefetch(p)
#define dn_prefetch_far(p)
#endif

/* A kernel's work is a function, which the dispatcher can call too. Launched with a second
   dimension, the kernel only stores that function's address in its first buffer. */
#ifdef DN_X86
#pragma OPENCL EXTENSION __cl_clang_function_pointers : begin
#pragma OPENCL EXTENSION __cl_clang_function_pointers : enable
#define DN_WORK_FUNCTION __attribute__((noinline)) void
#define DN_ENTER(WORK, P) \
    if (get_num_groups(1) > 1) *(global ulong *)*(const ulong *)&P = (ulong)&WORK; \
    else WORK(&P, get_group_id(0))
#else
#define DN_WORK_FUNCTION static inline void
#define DN_ENTER(WORK, P) WORK(&P, get_group_id(0))
#endif
#define dn_worker() dn_worker_number

/* Clang marks where each variable lives with two calls, unless its scope has a label. The runtime
   spends a tenth of a build on those calls, so a scope starts with a label that nothing uses. */
#define DN_LABEL(NUMBER) dn_scope_##NUMBER:;
#define DN_NUMBERED_LABEL(NUMBER) DN_LABEL(NUMBER)
#define DN_SCOPE DN_NUMBERED_LABEL(__COUNTER__)

/* Each lane of `a` and `b` holds two 16-bit integers, whose two products are added to its sum.
   The compiler makes one multiply-add instruction of exactly this form. */
static inline int8 dn_pair_products(int8 a, int8 b) {
    const int16 products = convert_int16(as_short16(a)) * convert_int16(as_short16(b));
    return products.even + products.odd;
}
static inline int8 __attribute__((overloadable)) dn_pair_dot(int8 a, int8 b, int8 sums) {
    return sums + dn_pair_products(a, b);
}
static inline int16 __attribute__((overloadable)) dn_pair_dot(int16 a, int16 b, int16 sums) {
    return sums + (int16)(dn_pair_products(a.lo, b.lo), dn_pair_products(a.hi, b.hi));
}

/* Lanes of two vectors, by their numbers. Written with swizzles, a transpose takes four times the
   instructions. */
#define dn_pick __builtin_shufflevector

#define dn_all_finite(v) all(isfinite(v))

/* These three compute nothing, and keep the compiler from spilling registers. */
#ifdef DN_X86
#define DN_NO_INSTRUCTION(...) __asm volatile("" __VA_ARGS__)
#else
#define DN_NO_INSTRUCTION(...)
#endif
/* Hides how a number was made. The compiler would keep a running pointer for each address that
   follows from it. */
static inline long dn_opaque(long number) {
    DN_NO_INSTRUCTION(: "+r"(number));
    return number;
}
/* Has a sum computed here. Its last product would be put off to the end of the loop. */
static inline void dn_settle(float8 sum) { DN_NO_INSTRUCTION(: : "X"(sum)); }
/* No vector register lives through a call, so the constants of one stage leave them to the next. */
static __attribute__((noinline, unused)) void dn_free_registers(void) { DN_NO_INSTRUCTION(); }
