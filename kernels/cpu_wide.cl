/* Vectors of bytes and shorts that fill a CPU's register. OpenCL C's own stop at 16 lanes. */

#define DN_WIDE_ACCESS(SPACE, T, N) \
    static inline T##N __attribute__((overloadable)) vload##N(int i, const SPACE T *p) { \
        return ((const SPACE dn_unaligned_##T##N *)p)[i]; \
    } \
    static inline void __attribute__((overloadable)) vstore##N(T##N v, int i, SPACE T *p) { \
        ((SPACE dn_unaligned_##T##N *)p)[i] = v; \
    }

#define DN_WIDE(T, N) \
    typedef T T##N __attribute__((ext_vector_type(N))); \
    typedef T##N dn_unaligned_##T##N __attribute__((aligned(1))); \
    DN_WIDE_ACCESS(global, T, N) \
    DN_WIDE_ACCESS(private, T, N) \
    static inline T##N __attribute__((overloadable)) dn_wide_max(T##N a, T##N b) { \
        return a > b ? a : b; \
    } \
    static inline T##N __attribute__((overloadable)) dn_wide_min(T##N a, T##N b) { \
        return a < b ? a : b; \
    }

DN_WIDE(char, 32)
DN_WIDE(char, 64)
DN_WIDE(uchar, 32)
DN_WIDE(uchar, 64)
DN_WIDE(short, 32)
DN_WIDE(ushort, 32)

#define convert_ushort32(v) __builtin_convertvector(v, ushort32)
#define dn_wide_low(v) (v).lo
#define dn_wide_high(v) (v).hi
