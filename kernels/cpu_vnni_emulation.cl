/* The functions of cpu_vnni.cl, cpu_avx_vnni.cl and cpu_small_weights.cl in portable OpenCL C. */

#define DN_EMULATE_VNNI(N) \
    static inline int##N __attribute__((overloadable)) \
    dn_vnni_dot(int##N a, int##N b, int##N sums) { \
        for (int low = 0; low < 32; low += 8) sums += (a >> low & 255) * (b << (24 - low) >> 24); \
        return sums; \
    } \
    static inline int##N __attribute__((overloadable)) \
    dn_vnni_pair_dot(int##N a, int##N b, int##N sums) { \
        return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16); \
    }

DN_EMULATE_VNNI(8)
DN_EMULATE_VNNI(16)
#define dn_vex_dot dn_vnni_dot
#define dn_vex_pair_dot dn_vnni_pair_dot
#define dn_small_dot dn_vnni_dot
#define dn_add_pairs dn_vnni_dot
#define dn_widen_pairs(sums, factor) ((sums) * (factor))
