/* VNNI. `dn_vnni_dot` adds to each lane the four products of its unsigned bytes in `a` and signed
   ones in `b`, and `dn_vnni_pair_dot` the two products of its 16-bit integers.

   No form of OpenCL C compiles to the first, and the compiler takes the second apart in an unrolled
   loop. So this names the compiler's own functions, with their signatures in Clang 22 and 23.
   `_runtime/isa.py` finds out whether that is safe. */

#define DN_VNNI(NAME, INSTRUCTION, T, COUNT, N, BITS) \
    typedef T dn_##T##COUNT __attribute__((ext_vector_type(COUNT))); \
    int##N dn_##INSTRUCTION##N(int##N, dn_##T##COUNT, dn_##T##COUNT) \
        __asm("llvm.x86.avx512." #INSTRUCTION "." #BITS); \
    static inline int##N __attribute__((overloadable)) NAME(int##N a, int##N b, int##N sums) { \
        return dn_##INSTRUCTION##N( \
            sums, __builtin_astype(a, dn_##T##COUNT), __builtin_astype(b, dn_##T##COUNT)); \
    }

DN_VNNI(dn_vnni_dot, vpdpbusd, char, 32, 8, 256)
DN_VNNI(dn_vnni_dot, vpdpbusd, char, 64, 16, 512)
DN_VNNI(dn_vnni_pair_dot, vpdpwssd, short, 16, 8, 256)

/* For Intel's CPUs, the compiler would split even its own function into a product and an addition,
   at half the rate. cpu_avx_vnni.cl explains the "r". */
static inline int16 __attribute__((overloadable)) dn_vnni_pair_dot(int16 a, int16 b, int16 sums) {
    __asm("vpdpwssd %2, %1, %0" : "+vr"(sums) : "vr"(a), "vr"(b));
    return sums;
}
