/* Functions that epilogues call. N is a number of lanes, or empty for a scalar.

   The CPU runtime's own exp, erf and so on are library calls, which spill a kernel's registers.
   These are inlined, have no branches, are right to a few ulp, and let NaN through. Their
   coefficients are fitted for the least relative error. */

#define DN_INLINE static inline __attribute__((always_inline))

/* exp(x) is 2^(n / 8) exp(r), where n is the integer nearest to x / STEP and r = x - n STEP. STEP
   is ln 2 / 8, in two parts. The first is short, so that its product with any n is exact. */
#define DN_STEP_HIGH (0.693359375f / 8)
#define DN_STEP_LOW (-2.12194440e-4f / 8)
#define DN_PER_STEP (1.44269502f * 8)
/* Adding this rounds a float to an integer, which is then in the low bits of the sum. */
#define DN_ROUNDER 0x1.8p23f

/* Entry i is the bits of 2^(i / 8), less i << 20. On a CPU a lookup is one permutation. */
#define DN_EIGHTHS \
    0x3f800000, 0x3f7b95c2, 0x3f7837f0, 0x3f75fed7, \
    0x3f7504f3, 0x3f75672a, 0x3f7744fd, 0x3f7ac0c7
constant uint dn_eighths[8] = {DN_EIGHTHS};
#define DN_LOOK_UP(n) dn_eighths[n & 7]
#define DN_LOOK_UP2(n) shuffle((uint8)(DN_EIGHTHS), n)
#define DN_LOOK_UP4(n) shuffle((uint8)(DN_EIGHTHS), n)
#ifdef DN_X86
#define DN_LOOK_UP8(n) __builtin_shufflevector((uint8)(DN_EIGHTHS), n)
#define DN_LOOK_UP16(n) __builtin_shufflevector((uint16)(DN_EIGHTHS, DN_EIGHTHS), n)
#else
#define DN_LOOK_UP8(n) shuffle((uint8)(DN_EIGHTHS), n)
#define DN_LOOK_UP16(n) shuffle((uint8)(DN_EIGHTHS), n)
#endif

#define DN_EXP(N) \
    /* As fma, but it also takes scalars. */ \
    DN_INLINE float##N dn_fma##N(float##N a, float##N b, float##N c) { return fma(a, b, c); } \
    /* exp(r) for |r| <= STEP / 2. */ \
    DN_INLINE float##N dn_exp_series##N(float##N r) { \
        return dn_fma##N(dn_fma##N(dn_fma##N(r, 0.166677f, 0.500065f), r, 1), r, 1); \
    } \
    /* 2^(n / 8), given n + DN_ROUNDER. It is 0 for 2^-127, and infinite for 2^128. */ \
    DN_INLINE float##N dn_power_of_two##N(float##N rounded) { \
        const uint##N n = as_uint##N(rounded); \
        return as_float##N(DN_LOOK_UP##N(n) + (n << 20)); \
    } \
    /* exp(x) 2^shift + addend, where x is held between low and high. */ \
    DN_INLINE float##N dn_exp_within##N( \
        float##N x, float##N low, float##N high, float##N shift, float##N addend) { \
        x = low > x ? low : x; \
        x = high < x ? high : x; \
        const float##N rounded = dn_fma##N(x, DN_PER_STEP, DN_ROUNDER + 8 * shift); \
        const float##N n = rounded - (DN_ROUNDER + 8 * shift); \
        const float##N r = dn_fma##N(n, -DN_STEP_LOW, dn_fma##N(n, -DN_STEP_HIGH, x)); \
        return dn_fma##N(dn_exp_series##N(r), dn_power_of_two##N(rounded), addend); \
    } \
    /* exp(x) + addend. It is wrong below -87.3, where exp(x) is subnormal, and 0 below -88. It \
       overflows from 88.68 on, a little too early. */ \
    DN_INLINE float##N dn_math_quick_exp##N(float##N x, float##N addend) { \
        return dn_exp_within##N(x, -88.03f, 88.73f, 0, addend); \
    } \
    /* Near both limits no float holds 2^(n / 8), so a factor 2^32 is applied apart from it. */ \
    DN_INLINE float##N dn_math_exp##N(float##N x) { \
        const float##N shift = x < 0 ? (float##N)(32) : (float##N)(-32); \
        const float##N factor = x < 0 ? (float##N)(0x1p-32f) : (float##N)(0x1p32f); \
        return dn_exp_within##N(x, -105, 89, shift, -0.0f) * factor; \
    }

#define DN_ERF(N) \
    /* |b|, or the least value at which the tails below are 0. */ \
    DN_INLINE float##N dn_tail_bound##N(float##N b) { \
        return 6.6345f < fabs(b) ? 6.6345f : fabs(b); \
    } \
    /* whole - weight t, where t is the probability that a normal variable lies beyond -2b or 2b. \
       It is exp(-2 b^2) times a rational. Here exp's remainder is -2r. */ \
    DN_INLINE float##N dn_less_tails##N(float##N whole, float##N weight, float##N b) { \
        const float##N rounded = dn_fma##N(b * b, -2 * DN_PER_STEP, DN_ROUNDER); \
        const float##N n = rounded - DN_ROUNDER; \
        /* The square stays inside the fma, since exp would magnify its rounding. */ \
        const float##N high = dn_fma##N(b, b, n * (DN_STEP_HIGH / 2)); \
        const float##N r = dn_fma##N(n, DN_STEP_LOW / 2, high); \
        float##N p = dn_fma##N(b, 0.128651679f, 0.639765561f); \
        p = dn_fma##N(p, b, 1.45048177f); \
        p = dn_fma##N(p, b, 1.74276388f); \
        p = dn_fma##N(p, b, 1); \
        float##N q = dn_fma##N(b, 0.322477371f, 1.60377252f); \
        q = dn_fma##N(q, b, 3.71511579f); \
        q = dn_fma##N(q, b, 4.77799416f); \
        q = dn_fma##N(q, b, 3.33853364f); \
        q = dn_fma##N(q, b, 1); \
        const float##N slope = dn_fma##N(dn_fma##N(r, -1.333416f, 2.00026f), r, -2); \
        const float##N rest = p * weight / q * dn_power_of_two##N(rounded); \
        return dn_fma##N(-rest, dn_fma##N(slope, r, 1), whole); \
    } \
    /* It is max(x, 0), less |x| times one tail. */ \
    DN_INLINE float##N dn_math_gelu##N(float##N x) { \
        const float##N halved = x * 0.5f; \
        const float##N b = dn_tail_bound##N(halved); \
        return dn_less_tails##N(halved + fabs(halved), b, b); \
    } \
    DN_INLINE float##N dn_math_erf##N(float##N x) { \
        const float##N s = x * x; \
        float##N p = dn_fma##N(s, -0.000609035953f, 0.00501196273f); \
        p = dn_fma##N(p, s, -0.0267789084f); \
        p = dn_fma##N(p, s, 0.112821408f); \
        p = dn_fma##N(p, s, -0.376125246f); \
        p = dn_fma##N(p, s, 1.12837911f); \
        const float##N outer = dn_less_tails##N(1, 1, dn_tail_bound##N(x * M_SQRT1_2_F)); \
        return s < 0.81f ? p * x : copysign(outer, x); \
    }

#define DN_TANH(N) \
    DN_INLINE float##N dn_math_tanh##N(float##N x) { \
        const float##N s = x * x; \
        float##N p = dn_fma##N(s, -0.0057170433f, 0.0206505861f); \
        p = dn_fma##N(p, s, -0.0537434965f); \
        p = dn_fma##N(p, s, 0.133314908f); \
        p = dn_fma##N(p, s, -0.333332837f); \
        const float##N outer = 1 - 2 / dn_math_quick_exp##N(2 * fabs(x), 1); \
        return copysign(s < 0.390625f ? dn_fma##N(p * s, x, x) : outer, x); \
    }

/* x is 2^n (1 + f), with 1 + f between sqrt(1/2), whose bits are 0x3f3504f3, and sqrt(2). */
#define DN_LOG(N) \
    /* The base is given by the logarithms of 2, which is of_two + of_two_low, and of e. */ \
    DN_INLINE float##N dn_logarithm##N(float##N x, float of_two, float of_two_low, float of_e) { \
        const uint##N bits = as_uint##N(x < FLT_MIN ? x * 0x1p23f : x) - 0x3f3504f3u; \
        const float##N exponent = convert_float##N(as_int##N(bits) >> 23); \
        const float##N n = x < FLT_MIN ? exponent - 23 : exponent; \
        const float##N f = as_float##N((bits & 0x7fffffu) + 0x3f3504f3u) - 1; \
        float##N p = dn_fma##N(f, 0.0897950754f, -0.144268706f); \
        p = dn_fma##N(p, f, 0.148836866f); \
        p = dn_fma##N(p, f, -0.165517896f); \
        p = dn_fma##N(p, f, 0.199634776f); \
        p = dn_fma##N(p, f, -0.250025839f); \
        p = dn_fma##N(p, f, 0.333339334f); \
        p = dn_fma##N(p, f, -0.499999821f); \
        const float##N rest = dn_fma##N(p * f, f, f) * of_e; \
        const float##N low = of_two_low == 0 ? rest : dn_fma##N(n, of_two_low, rest); \
        const float##N finite = dn_fma##N(n, of_two, low); \
        const float##N undefined = x == 0 ? (float##N)(-INFINITY) : (float##N)(NAN); \
        return x > 0 ? (x < INFINITY ? finite : x) : undefined; \
    } \
    DN_INLINE float##N dn_math_log##N(float##N x) { return dn_logarithm##N(x, M_LN2_F, 0, 1); } \
    /* These two give a whole number at each power of their base. */ \
    DN_INLINE float##N dn_math_binary_log##N(float##N x) { \
        return dn_logarithm##N(x, 1, 0, M_LOG2E_F); \
    } \
    DN_INLINE float##N dn_math_decimal_log##N(float##N x) { \
        return dn_logarithm##N(x, 0.30103001f, -1.43209889e-8f, M_LOG10E_F); \
    }

#define DN_MATH_F32(N) DN_EXP(N) DN_ERF(N) DN_TANH(N) DN_LOG(N)

/* Byte i of a table of 256, which comes as four vectors of words. On AVX-512, 16 lanes find their
   words with one permutation of each vector. Elsewhere they read them from memory. */
#ifdef DN_X86
DN_INLINE uint16 __attribute__((overloadable))
dn_words_at(uint16 i, uint16 a, uint16 b, uint16 c, uint16 d) {
    const uint16 n = i >> 2;
    const int16 is_odd = (i & 64) != 0;
    const uint16 low = is_odd ? __builtin_shufflevector(b, n) : __builtin_shufflevector(a, n);
    const uint16 high = is_odd ? __builtin_shufflevector(d, n) : __builtin_shufflevector(c, n);
    return (i & 128) != 0 ? high : low;
}
#define DN_WORDS_AT16(N)
#else
#define DN_WORDS_AT16 DN_WORDS_AT
#endif
#define DN_WORDS_AT(N) \
    DN_INLINE uint##N __attribute__((overloadable)) \
    dn_words_at(uint##N i, uint16 a, uint16 b, uint16 c, uint16 d) { \
        const uint16 table[4] = {a, b, c, d}; \
        uint *lanes = (uint *)&i; \
        for (uint n = 0; n < sizeof i / 4; n++) lanes[n] = ((const uint *)table)[lanes[n] >> 2]; \
        return i; \
    }
#define DN_WORDS_AT2 DN_WORDS_AT
#define DN_WORDS_AT4 DN_WORDS_AT
#define DN_WORDS_AT8 DN_WORDS_AT
#define DN_MATH_U8(N) \
    DN_WORDS_AT##N(N) \
    DN_INLINE uchar##N dn_math_look_up##N(uint##N i, uint16 a, uint16 b, uint16 c, uint16 d) { \
        const uint##N words = dn_words_at(i, a, b, c, d); \
        const uint##N shift = i << 3; \
        return convert_uchar##N(words >> shift | words << -shift); \
    }

/* Arithmetic that wraps and never traps. C leaves signed overflow undefined, and division by 0 or
   of the lowest value by -1 too. Here a division by 0 gives 0. */
#define DN_WRAPPING(NAME, OPERATOR, N) \
    DN_INLINE long##N dn_math_##NAME##N(long##N x, long##N y) { \
        return as_long##N(as_ulong##N(x) OPERATOR as_ulong##N(y)); \
    }
#define DN_MATH_S64(N) \
    DN_WRAPPING(add, +, N) DN_WRAPPING(sub, -, N) DN_WRAPPING(mul, *, N) \
    DN_WRAPPING(shift_left, <<, N) DN_WRAPPING(shift_right, >>, N) \
    static inline long##N dn_math_div##N(long##N x, long##N y) { \
        const long##N is_special = (y == 0) | (y == -1); \
        const long##N quotient = x / (is_special ? (long##N)(1) : y); \
        return is_special ? dn_math_mul##N(x, y) : quotient; \
    } \
    static inline long##N dn_math_fmod##N(long##N x, long##N y) { \
        return x % ((y == 0) | (y == -1) ? (long##N)(1) : y); \
    } \
    /* A negative exponent gives the truncated reciprocal, which only 1 and -1 survive. */ \
    static inline long##N dn_math_power##N(long##N x, long##N y) { \
        long##N result = (y < 0) & (x != 1) & (x != -1) ? (long##N)(0) : (long##N)(1); \
        for (y = y < 0 ? y & 1 : y; any(-y); y >>= 1) { \
            result = (y & 1) != 0 ? dn_math_mul##N(result, x) : result; \
            x = dn_math_mul##N(x, x); \
        } \
        return result; \
    }
