/* The four bytes of `a` times those of each word of `b`. The compiler makes a dp4a of each. */
#define DN_DP4A_LANE(i) { \
    const int4 y = convert_int4(DN_BYTES(b.s##i)); \
    sums.s##i = sums.s##i + x.s0 * y.s0 + x.s1 * y.s1 + x.s2 * y.s2 + x.s3 * y.s3; \
}
#define DN_DP4A(NAME, A) \
    static inline int8 dn_dp4a_##NAME(int a, int8 b, int8 sums) { \
        const int4 x = convert_int4(as_##A(a)); \
        DN_EACH8(DN_DP4A_LANE) \
        return sums; \
    }

#define DN_BYTES as_char4
DN_DP4A(s8_s8, char4)
DN_DP4A(u8_s8, uchar4)
#undef DN_BYTES
#define DN_BYTES as_uchar4
DN_DP4A(s8_u8, char4)
DN_DP4A(u8_u8, uchar4)
