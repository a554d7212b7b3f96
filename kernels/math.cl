/* Functions that epilogues call. N is a number of lanes, or empty for a scalar.

   The CPU runtime's own exp, erf and so on are library calls, which spill a kernel's registers.
   These are inlined, have no branches, are right to a few ulp, and let NaN through. Their
   coefficients are minimax fits for the least relative error. */

#define DN_INLINE static inline __attribute__((always_inline))

/* Adding this rounds a float to an integer n, and leaves n + 127 in the low bits of the sum. */
#define DN_ROUNDER (0x1.8p23f + 127)
#define DN_LOG2_E 1.44269502f
/* ln 2 in two parts. The first is short, so that its product with any exponent is exact. */
#define DN_LN2_HIGH 0.693359375f
#define DN_LN2_LOW (-2.12194440e-4f)

#define DN_EXP(N) \
    /* As fma, but it also takes scalars. */ \
    DN_INLINE float##N dn_fma##N(float##N a, float##N b, float##N c) { return fma(a, b, c); } \
    DN_INLINE float##N dn_clamp##N(float##N x, float##N low, float##N high) { \
        x = low > x ? low : x; \
        return high < x ? high : x; \
    } \
    /* exp(r) for |r| <= ln 2 / 2. */ \
    DN_INLINE float##N dn_exp_series##N(float##N r) { \
        float##N p = dn_fma##N(r, 0.00829028338f, 0.0418980978f); \
        p = dn_fma##N(p, r, 0.166676372f); \
        p = dn_fma##N(p, r, 0.499991477f); \
        p = dn_fma##N(p, r, 0.999999702f); \
        return dn_fma##N(p, r, 1); \
    } \
    /* exp(x) / 2^n, where n is the integer nearest to x / ln 2. */ \
    DN_INLINE float##N dn_exp_fraction##N(float##N x, float##N n) { \
        return dn_exp_series##N(dn_fma##N(n, -DN_LN2_LOW, dn_fma##N(n, -DN_LN2_HIGH, x))); \
    } \
    /* 2^n, given n + DN_ROUNDER. It is 0 for n = -127, and infinite for n = 128. */ \
    DN_INLINE float##N dn_power_of_two##N(float##N rounded) { \
        return as_float##N(as_uint##N(rounded) << 23); \
    } \
    /* As exp, but 0 below -87.6 and infinite above 88.3, just short of float's own limits. */ \
    DN_INLINE float##N dn_math_quick_exp##N(float##N x) { \
        x = dn_clamp##N(x, -88, 89); \
        const float##N rounded = dn_fma##N(x, DN_LOG2_E, DN_ROUNDER); \
        return dn_exp_fraction##N(x, rounded - DN_ROUNDER) * dn_power_of_two##N(rounded); \
    } \
    /* 2^n is applied in two halves, since near both limits no float holds it. */ \
    DN_INLINE float##N dn_math_exp##N(float##N x) { \
        x = dn_clamp##N(x, -105, 89); \
        const float##N n = dn_fma##N(x, DN_LOG2_E, DN_ROUNDER) - DN_ROUNDER; \
        const float##N first = dn_fma##N(n, 0.5f, DN_ROUNDER); \
        const float##N second = n - (first - DN_ROUNDER) + DN_ROUNDER; \
        return dn_exp_fraction##N(x, n) * dn_power_of_two##N(first) * dn_power_of_two##N(second); \
    }

#define DN_ERF(N) \
    /* The probability that a normal variable exceeds a >= 0: exp(-a^2 / 2) times a rational. */ \
    DN_INLINE float##N dn_normal_tail##N(float##N a) { \
        a = 13.27f < a ? 13.27f : a; \
        const float##N factor = a * -0.5f; \
        const float##N rounded = dn_fma##N(a * factor, DN_LOG2_E, DN_ROUNDER); \
        const float##N n = rounded - DN_ROUNDER; \
        /* The square stays inside the fma, since exp would magnify its rounding. */ \
        const float##N r = dn_fma##N(n, -DN_LN2_LOW, dn_fma##N(a, factor, n * -DN_LN2_HIGH)); \
        float##N p = dn_fma##N(a, 0.00402036496f, 0.0399853475f); \
        p = dn_fma##N(p, a, 0.181310222f); \
        p = dn_fma##N(p, a, 0.435690969f); \
        p = dn_fma##N(p, a, 0.5f); \
        float##N q = dn_fma##N(a, 0.0100774178f, 0.100235783f); \
        q = dn_fma##N(q, a, 0.464389473f); \
        q = dn_fma##N(q, a, 1.19449854f); \
        q = dn_fma##N(q, a, 1.66926682f); \
        q = dn_fma##N(q, a, 1); \
        return p / q * dn_exp_series##N(r) * dn_power_of_two##N(rounded); \
    } \
    DN_INLINE float##N dn_math_normal_cdf##N(float##N x) { \
        const float##N tail = dn_normal_tail##N(fabs(x)); \
        return x < 0 ? tail : 1 - tail; \
    } \
    DN_INLINE float##N dn_math_erf##N(float##N x) { \
        const float##N s = x * x; \
        float##N p = dn_fma##N(s, -0.000609035953f, 0.00501196273f); \
        p = dn_fma##N(p, s, -0.0267789084f); \
        p = dn_fma##N(p, s, 0.112821408f); \
        p = dn_fma##N(p, s, -0.376125246f); \
        p = dn_fma##N(p, s, 1.12837911f); \
        const float##N outer = dn_fma##N(dn_normal_tail##N(fabs(x) * M_SQRT2_F), -2, 1); \
        return s < 0.81f ? p * x : copysign(outer, x); \
    }

#define DN_TANH(N) \
    DN_INLINE float##N dn_math_tanh##N(float##N x) { \
        const float##N s = x * x; \
        float##N p = dn_fma##N(s, -0.0057170433f, 0.0206505861f); \
        p = dn_fma##N(p, s, -0.0537434965f); \
        p = dn_fma##N(p, s, 0.133314908f); \
        p = dn_fma##N(p, s, -0.333332837f); \
        const float##N outer = 1 - 2 / (1 + dn_math_quick_exp##N(2 * fabs(x))); \
        return copysign(s < 0.390625f ? dn_fma##N(p * s, x, x) : outer, x); \
    }

/* x is 2^n (1 + f), with 1 + f between sqrt(1/2), whose bits are 0x3f3504f3, and sqrt(2). */
#define DN_LOG(N) \
    DN_INLINE float##N dn_math_log##N(float##N x) { \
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
        const float##N finite = dn_fma##N(n, M_LN2_F, dn_fma##N(p * f, f, f)); \
        const float##N undefined = x == 0 ? (float##N)(-INFINITY) : (float##N)(NAN); \
        return x > 0 ? (x < INFINITY ? finite : x) : undefined; \
    }

#define DN_MATH_F32(N) DN_EXP(N) DN_ERF(N) DN_TANH(N) DN_LOG(N)

/* Arithmetic that wraps and never traps. C leaves signed overflow undefined, and division by 0 or
   of the lowest value by -1 too. Here a division by 0 gives 0. */
#define DN_WRAPPING(NAME, OPERATOR, N) \
    DN_INLINE long##N dn_math_##NAME##N(long##N x, long##N y) { \
        return as_long##N(as_ulong##N(x) OPERATOR as_ulong##N(y)); \
    }
#define DN_MATH_S64(N) \
    DN_WRAPPING(add, +, N) DN_WRAPPING(sub, -, N) DN_WRAPPING(mul, *, N) \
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
