/* The functions of cpu_bf16.cl in portable OpenCL C, with the same bits. */

#define DN_EMULATE_BF16(N) \
    static inline float##N dn_bf16_flush##N(uint##N bits) { \
        return as_float##N((bits & 0x7f800000u) == 0 ? bits & 0x80000000u : bits); \
    } \
    /* The high halves come first, and each product is added with a rounding of its own. */ \
    static inline float##N __attribute__((overloadable)) \
    dn_bf16_dot(float##N a, float##N b, float##N sums) { \
        for (int shift = 0; shift <= 16; shift += 16) { \
            const float##N x = dn_bf16_flush##N(as_uint##N(a) << shift & 0xffff0000u); \
            const float##N y = dn_bf16_flush##N(as_uint##N(b) << shift & 0xffff0000u); \
            sums = fma(x, y, dn_bf16_flush##N(as_uint##N(sums))); \
        } \
        return dn_bf16_flush##N(as_uint##N(sums)); \
    } \
    static inline ushort##N __attribute__((overloadable)) dn_bf16_round(float##N x) { \
        const uint##N bits = as_uint##N(dn_bf16_flush##N(as_uint##N(x))); \
        const uint##N rounded = bits + 0x7fffu + (bits >> 16 & 1u); \
        return convert_ushort##N((x == x ? rounded : bits | 0x400000u) >> 16); \
    }

DN_EMULATE_BF16(8)
DN_EMULATE_BF16(16)
