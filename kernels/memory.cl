/* Vector accesses that are strided, or masked lane by lane. A mask is a word with lane 0 lowest. */

#define DN_EACH2(F) F(0) F(1)
#define DN_EACH4(F) DN_EACH2(F) F(2) F(3)
#define DN_EACH8(F) DN_EACH4(F) F(4) F(5) F(6) F(7)
#define DN_EACH16(F) DN_EACH8(F) F(8) F(9) F(a) F(b) F(c) F(d) F(e) F(f)

#define DN_LOAD_LANE(i) if (mask >> 0x##i & 1) v.s##i = p[0x##i * stride];
#define DN_STORE_LANE(i) if (mask >> 0x##i & 1) p[0x##i * stride] = v.s##i;
#define DN_LANE_TO_BIT(i) word |= (v.s##i & 1) << 0x##i;
#define DN_BIT_TO_LANE(i) v.s##i = -(word >> 0x##i & 1);

#define DN_LANEWISE(SPACE, T, N, LOAD, STORE) \
    static inline T##N dn_load_lanes_##SPACE##_##T##N(const SPACE T *p, long stride, int mask) { \
        T##N v = 0; \
        DN_EACH##N(DN_LOAD_LANE) \
        return v; \
    } \
    static inline void dn_store_lanes_##SPACE##_##T##N(T##N v, SPACE T *p, long stride, int mask) { \
        DN_EACH##N(DN_STORE_LANE) \
    } \
    static inline T##N dn_load_dense_##SPACE##_##T##N(const SPACE T *p, long stride, int mask) { \
        if (mask == (1 << N) - 1) return LOAD(0, p); \
        return mask ? dn_load_lanes_##SPACE##_##T##N(p, stride, mask) : (T##N)(0); \
    } \
    static inline void dn_store_dense_##SPACE##_##T##N(T##N v, SPACE T *p, long stride, int mask) { \
        if (mask == (1 << N) - 1) STORE(v, 0, p); \
        else if (mask) dn_store_lanes_##SPACE##_##T##N(v, p, stride, mask); \
    }

/* The dense forms for a CPU. The compiler makes one masked instruction of each of these loops.
   AVX2's masked store takes 20 cycles on AMD, so there the first lanes are stored IN_PARTS. */
#define DN_PRAGMA(TEXT) _Pragma(#TEXT)
#define DN_FOR_LANES(N, HOW) \
    DN_PRAGMA(clang loop vectorize(HOW) vectorize_width(N) unroll(disable)) \
    for (int i = 0; i < N; i++)
#define DN_STORE_PART(N, PART) \
    if (N > PART && mask >> (at + PART - 1) & 1) { \
        vstore##PART(vload##PART(0, lanes + at), 0, p + at); \
        at += PART; \
    }
#define DN_MASKED(SPACE, T, N, IN_PARTS) \
    static inline T##N dn_load_masked_##SPACE##_##T##N(const SPACE T *p, long stride, int mask) { \
        if (mask == (1 << N) - 1) return vload##N(0, p); \
        if (!mask) return 0; \
        T lanes[N]; \
        DN_FOR_LANES(N, enable) lanes[i] = mask >> i & 1 ? p[i] : 0; \
        return vload##N(0, lanes); \
    } \
    static inline void dn_store_masked_##SPACE##_##T##N(T##N v, SPACE T *p, long stride, int mask) { \
        T lanes[N]; \
        if (mask == (1 << N) - 1) vstore##N(v, 0, p); \
        else if (IN_PARTS && !(mask & (mask + 1))) { \
            int at = 0; \
            vstore##N(v, 0, lanes); \
            DN_STORE_PART(N, 8) DN_STORE_PART(N, 4) DN_STORE_PART(N, 2) \
            if (mask >> at & 1) p[at] = lanes[at]; \
        } else if (mask) { \
            vstore##N(v, 0, lanes); \
            DN_FOR_LANES(N, assume_safety) if (mask >> i & 1) p[i] = lanes[i]; \
        } \
    }

/* Like vloadn and vstoren, for compilers that only move a vector at once if it is aligned. */
#define DN_WHOLE(SPACE, T, N, ALIGNED) \
    static inline T##N dn_load_##SPACE##_##T##N(int i, const SPACE T *p) { \
        if (ALIGNED) return ((const SPACE T##N *)p)[i]; \
        return vload##N(i, p); \
    } \
    static inline void dn_store_##SPACE##_##T##N(T##N v, int i, SPACE T *p) { \
        if (ALIGNED) ((SPACE T##N *)p)[i] = v; \
        else vstore##N(v, i, p); \
    }
#define DN_ALIGNED_LOCAL(T, N) DN_WHOLE(local, T, N, 1)
#define DN_ALIGNED_GLOBAL(T, N) DN_WHOLE(global, T, N, (size_t)p % sizeof(T##N) == 0)

/* Like vloadn for bytes and halves, by way of the W aligned words or more that hold them. */
#define DN_BY_WORDS(T, N, W) \
    static inline T##N dn_load_words_##T##N(int i, const global T *p) { \
        const uint skew = (size_t)p % 4; \
        const global uint *words = (const global uint *)((const global char *)p - skew); \
        uint##W v = vload##W(i, words); \
        if (skew) v = v >> 8 * skew | vload##W(i, words + 1) << (32 - 8 * skew); \
        return as_##T##N(v); \
    }

#define DN_MASK_WORDS(N) \
    static inline int dn_bits##N(int##N v) { \
        int word = 0; \
        DN_EACH##N(DN_LANE_TO_BIT) \
        return word; \
    } \
    static inline int##N dn_lanes##N(int word) { \
        int##N v; \
        DN_EACH##N(DN_BIT_TO_LANE) \
        return v; \
    }

/* The mask of the first `count` of so many lanes. */
static inline int dn_low_bits(long count, int lanes) {
    return (1 << (count < 0 ? 0 : count > lanes ? lanes : (int)count)) - 1;
}
