/* The functions of cpu_amx.cl in portable OpenCL C, after Intel's manual.

   `state` holds the 64 bytes of the configuration, a word that is 1 while that is in force, and from
   byte 128 on eight tiles of 16 rows of 64 bytes. Where the CPU would fault, the word becomes 0, and
   every later store gives a value that no test accepts. */

#define DN_AMX_VALID(state) ((state)[16])
#define DN_AMX_ROW(state, tile, row) ((state) + 32 + ((tile) * 16 + (row)) * 16)

/* Byte 0 of the configuration is the palette, and byte 1 the row at which to resume. The bytes in a
   row of each of 16 tiles follow from byte 16 on, and their numbers of rows from byte 48 on. */
static inline int dn_amx_row_bytes(const int *state, int tile) {
    return state[4 + tile / 2] >> tile % 2 * 16 & 0xffff;
}
static inline int dn_amx_rows(const int *state, int tile) {
    return state[12 + tile / 4] >> tile % 4 * 8 & 0xff;
}

static inline void dn_amx_require(int *state, int holds) { DN_AMX_VALID(state) &= holds; }

static inline void dn_amx_use(int *state, int tile) {
    dn_amx_require(state, dn_amx_rows(state, tile) > 0 && dn_amx_row_bytes(state, tile) % 4 == 0);
}

static inline void dn_amx_clear(int *state, int tile) {
    for (int row = 0; row < 16; row++) vstore16((int16)(0), 0, DN_AMX_ROW(state, tile, row));
}

__attribute__((noinline)) void dn_amx_configure(int *state) {
    DN_AMX_VALID(state) = state[0] == 1 && !(state[1] | state[2] | state[3]);
    for (int tile = 0; tile < 16; tile++) {
        const int rows = dn_amx_rows(state, tile);
        const int bytes = dn_amx_row_bytes(state, tile);
        dn_amx_require(state, rows <= (tile < 8 ? 16 : 0) && bytes <= 64 && !rows == !bytes);
        if (tile < 8) dn_amx_clear(state, tile);
    }
}

static inline void dn_amx_release(int *state) { DN_AMX_VALID(state) = 0; }

__attribute__((noinline)) void dn_amx_zero(int *state, int tile) {
    dn_amx_require(state, dn_amx_rows(state, tile) > 0);
    dn_amx_clear(state, tile);
}

/* A load reads every configured byte of every configured row, and clears the rest of the tile. */
#define DN_AMX_LOAD(SPACE) \
    __attribute__((noinline, overloadable)) void \
    dn_amx_load(int *state, int tile, const SPACE void *p, long stride) { \
        dn_amx_use(state, tile); \
        dn_amx_clear(state, tile); \
        for (int row = 0; row < dn_amx_rows(state, tile) * DN_AMX_VALID(state); row++) { \
            const SPACE uchar *from = (const SPACE uchar *)p + row * stride; \
            int *to = DN_AMX_ROW(state, tile, row); \
            const int words = dn_amx_row_bytes(state, tile) / 4; \
            for (int i = 0; i < words; i++) to[i] = as_int(vload4(i, from)); \
        } \
    }
DN_AMX_LOAD(global)
DN_AMX_LOAD(private)
static inline void __attribute__((overloadable))
dn_amx_load(int *state, int tile, long address, long stride) {
    dn_amx_load(state, tile, (const global void *)address, stride);
}
#define dn_amx_stream dn_amx_load

__attribute__((noinline)) void dn_amx_store(int *state, int tile, void *p, long stride) {
    dn_amx_use(state, tile);
    for (int row = 0; row < min(dn_amx_rows(state, tile), 16); row++) {
        uchar *to = (uchar *)p + row * stride;
        for (int i = 0; i < min(dn_amx_row_bytes(state, tile), 64) / 4; i++) {
            const int word = DN_AMX_VALID(state) ? DN_AMX_ROW(state, tile, row)[i] : INT_MAX;
            vstore4(as_uchar4(word), i, to);
        }
    }
}

/* C is M by N words, A is M by K and B is K by N, in three different tiles. Gives K. */
static inline int dn_amx_depth(int *state, int c, int a, int b) {
    dn_amx_use(state, c);
    dn_amx_use(state, a);
    dn_amx_use(state, b);
    dn_amx_require(state, c != a && c != b && a != b);
    dn_amx_require(state, dn_amx_rows(state, c) == dn_amx_rows(state, a));
    dn_amx_require(state, dn_amx_row_bytes(state, c) == dn_amx_row_bytes(state, b));
    dn_amx_require(state, dn_amx_row_bytes(state, a) == 4 * dn_amx_rows(state, b));
    return dn_amx_rows(state, b) * DN_AMX_VALID(state);
}

/* tdpbusd takes unsigned bytes of A and signed ones of B, and tdpbsud the reverse. Sums wrap. */
#define dn_amx_dot_bytes(state, c, a, b) dn_amx_dot_mixed(state, c, a, b, 255, -1)
#define dn_amx_dot_signed_bytes(state, c, a, b) dn_amx_dot_mixed(state, c, a, b, -1, 255)
__attribute__((noinline)) void dn_amx_dot_mixed(
    int *state, int c, int a, int b, int a_mask, int b_mask) {
    const int depth = dn_amx_depth(state, c, a, b);
    for (int m = 0; m < dn_amx_rows(state, c) * DN_AMX_VALID(state); m++) {
        uint16 sums = as_uint16(vload16(0, DN_AMX_ROW(state, c, m)));
        for (int k = 0; k < depth; k++) {
            const int x = DN_AMX_ROW(state, a, m)[k];
            const int16 y = vload16(0, DN_AMX_ROW(state, b, k));
            for (int low = 0; low < 32; low += 8)
                sums += as_uint16(
                    (x << (24 - low) >> 24 & a_mask) * (y << (24 - low) >> 24 & b_mask));
        }
        vstore16(as_int16(sums), 0, DN_AMX_ROW(state, c, m));
    }
}

static inline float16 dn_amx_flush(int16 bits) {
    return as_float16((bits & 0x7f800000) == 0 ? bits & INT_MIN : bits);
}
static inline float16 dn_amx_fma(int16 x, int16 y, float16 sums) {
    return dn_amx_flush(as_int16(fma(dn_amx_flush(x), dn_amx_flush(y), sums)));
}

/* tdpbf16ps: the low and the high halves are summed apart, from 0. Those two sums are added, and
   then go into C. Subnormals count as zero throughout. */
__attribute__((noinline)) void dn_amx_dot_bf16(int *state, int c, int a, int b) {
    const int depth = dn_amx_depth(state, c, a, b);
    for (int m = 0; m < dn_amx_rows(state, c) * DN_AMX_VALID(state); m++) {
        float16 low = 0, high = 0;
        for (int k = 0; k < depth; k++) {
            const int16 x = DN_AMX_ROW(state, a, m)[k];
            const int16 y = vload16(0, DN_AMX_ROW(state, b, k));
            low = dn_amx_fma(x << 16, y << 16, low);
            high = dn_amx_fma(x & ~0xffff, y & ~0xffff, high);
        }
        int *sums = DN_AMX_ROW(state, c, m);
        const float16 total = dn_amx_flush(vload16(0, sums)) + dn_amx_flush(as_int16(low + high));
        vstore16(as_int16(dn_amx_flush(as_int16(total))), 0, sums);
    }
}
