/* AVX-VNNI: the two functions of cpu_vnni.cl on 32 bytes, for CPUs without AVX-512.

   The runtime compiles for those CPUs as for plain AVX2, and then refuses the compiler's own
   functions. So this is assembly. The front end accepts the constraint "x", a vector register, only
   beside "r", which no vector fits. With "X" it would store the sums before every instruction.

   The "evex" twins are the same instructions in AVX-512's encoding. They let the tests run these
   kernels on a CPU that has only that one. `_runtime/avx_vnni.py` finds out which are safe. */

#define DN_AVX_VNNI(NAME, ENCODING, INSTRUCTION) \
    static inline int8 NAME(int8 a, int8 b, int8 sums) { \
        __asm("%{" #ENCODING "%} " #INSTRUCTION " %2, %1, %0" : "+xr"(sums) : "xr"(a), "xr"(b)); \
        return sums; \
    }

DN_AVX_VNNI(dn_vex_dot, vex, vpdpbusd)
DN_AVX_VNNI(dn_vex_pair_dot, vex, vpdpwssd)
DN_AVX_VNNI(dn_evex_dot, evex, vpdpbusd)
DN_AVX_VNNI(dn_evex_pair_dot, evex, vpdpwssd)
