/* Philox4x32-10, on N consecutive blocks from the number `block` on, which is a multiple of N.
   `words` receives four vectors. `_problems/random.py` describes the key and the counter. */

#define DN_PHILOX(N, LANE_NUMBERS) \
    static inline __attribute__((always_inline)) \
    void dn_philox##N(private uint *words, ulong key, ulong stream, ulong block) { \
        uint##N a = (uint)block + (uint##N)LANE_NUMBERS, b = (uint)(block >> 32); \
        uint##N c = (uint)stream, d = (uint)(stream >> 32); \
        _Pragma("unroll") for (uint turn = 0; turn < 10; turn++) { \
            const ulong##N first = convert_ulong##N(a) * 0xd2511f53UL; \
            const ulong##N second = convert_ulong##N(c) * 0xcd9e8d57UL; \
            a = convert_uint##N(second >> 32) ^ b ^ ((uint)key + turn * 0x9e3779b9u); \
            c = convert_uint##N(first >> 32) ^ d ^ ((uint)(key >> 32) + turn * 0xbb67ae85u); \
            b = convert_uint##N(second); \
            d = convert_uint##N(first); \
        } \
        private uint##N *vectors = (private uint##N *)words; \
        vectors[0] = a, vectors[1] = b, vectors[2] = c, vectors[3] = d; \
    }

DN_PHILOX(, (0))
DN_PHILOX(16, (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
