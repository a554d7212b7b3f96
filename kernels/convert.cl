/* Conversions that OpenCL C lacks. N is a number of lanes, or empty for a scalar. */

#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

/* float16 and bfloat16 are held as their bits. Both round to nearest even. */
#define DN_HALVES(N) \
    static inline float##N dn_from_f16_##N(ushort##N bits) { \
        return vload_half##N(0, (const private half *)&bits); \
    } \
    static inline ushort##N dn_to_f16_##N(float##N x) { \
        ushort##N bits; \
        vstore_half##N##_rte(x, 0, (private half *)&bits); \
        return bits; \
    } \
    static inline float##N dn_from_bf16_##N(ushort##N bits) { \
        return as_float##N(convert_uint##N(bits) << 16); \
    } \
    static inline ushort##N dn_to_bf16_##N(float##N x) { \
        const uint##N bits = as_uint##N(x); \
        const uint##N rounded = bits + 0x7fffu + ((bits >> 16) & 1u); \
        return convert_ushort##N((x == x ? rounded : (uint##N)(0x7fc00000u)) >> 16); \
    }

/* A wider value as a float whose last bit tells whether anything was cut off. Rounding that to
   a half gives what rounding the value itself would. */
#define DN_ROUND_TO_ODD(T, N) \
    static inline float##N dn_odd_##T##N(T##N x) { \
        const float##N cut = convert_float##N##_rtz(x); \
        return as_float##N(as_int##N(cut) | (convert_int##N(convert_##T##N(cut) != x) & 1)); \
    }

/* As convert_T_sat_rte, in half the CPU's instructions. Adding 1.5 * 2^23 leaves the rounded value
   in the low bits, and a conversion between integers keeps those. */
#define DN_TO_NARROW(T, N, LOW, HIGH) \
    static inline T##N dn_to_##T##N(float##N x) { \
        if (LOW) x = x == x ? x : 0; \
        x = x > LOW ? x : LOW; \
        x = x < HIGH ? x : HIGH; \
        return convert_##T##N(as_int##N(x + 0x1.8p23f)); \
    }

/* As convert_doubleN, which the CPU runtime makes of four lanes at a time. */
#define DN_TO_DOUBLE(N) \
    static inline double##N dn_to_double##N(float##N x) { \
        return __builtin_convertvector(x, double##N); \
    }
