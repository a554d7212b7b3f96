/* `dn_small_dot` is VNNI's `dn_vnni_dot` in AVX2's instructions, for weights from -64 to 64. The
   first adds two products in 16 bits and saturates, which 2 * 255 * 64 is too small to do.

   The last two functions turn such sums into bytes.

   This names the compiler's own functions. `_runtime/isa.py` finds out whether that is safe. */

typedef char dn_bytes __attribute__((ext_vector_type(32)));
short16 dn_vpmaddubsw(dn_bytes, dn_bytes) __asm("llvm.x86.avx2.pmadd.ub.sw");
int8 dn_vpmaddwd(short16, short16) __asm("llvm.x86.avx2.pmadd.wd");

/* In assembly, since the compiler would regroup the sums of an unrolled loop, and spill them.
   cpu_avx_vnni.cl explains the constraints. */
static inline int8 __attribute__((overloadable)) dn_small_dot(int8 a, int8 b, int8 sums) {
    int8 products;
    __asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
          : "+xr"(sums), "=&xr"(products) : "xr"(a), "xr"(b), "xr"((short16)(1)));
    return sums;
}
static inline int16 __attribute__((overloadable)) dn_small_dot(int16 a, int16 b, int16 sums) {
    return (int16)(dn_small_dot(a.lo, b.lo, sums.lo), dn_small_dot(a.hi, b.hi, sums.hi));
}

/* The same in two halves, for products so small that many add up in 16 bits. A lane of `sums` holds
   two such sums. */
static inline int8 dn_add_pairs(int8 a, int8 b, int8 sums) {
    const short16 pairs =
        dn_vpmaddubsw(__builtin_astype(a, dn_bytes), __builtin_astype(b, dn_bytes));
    return as_int8(as_short16(sums) + pairs);
}
static inline int8 dn_widen_pairs(int8 sums, int factor) {
    return dn_vpmaddwd(as_short16(sums), (short16)((short)factor));
}

/* As convert_uchar16_sat_rte. NaN, and whatever is too low for an int, become the lowest int. */
int8 dn_vcvtps2dq(float8) __asm("llvm.x86.avx.cvt.ps2dq.256");
short16 dn_vpackssdw(int8, int8) __asm("llvm.x86.avx2.packssdw");
char16 dn_vpackuswb(short8, short8) __asm("llvm.x86.sse2.packuswb.128");

static inline uchar16 dn_round_to_bytes(float8 low, float8 high) {
    const short16 halves = dn_vpackssdw(
        dn_vcvtps2dq(low > 255 ? 255 : low), dn_vcvtps2dq(high > 255 ? 255 : high));
    return as_uchar16(as_int4(dn_vpackuswb(halves.lo, halves.hi)).s0213);
}

/* 16 bytes of a table of 256. Each shuffle serves two parts of 16 entries, one in each half of a
   vector. A place outside its part gets its highest bit set, and so gives 0. */
dn_bytes dn_vpshufb(dn_bytes, dn_bytes) __asm("llvm.x86.avx2.pshuf.b");

static inline uchar16 dn_look_up_bytes(uchar16 places, uint16 a, uint16 b, uint16 c, uint16 d) {
    typedef uchar offsets __attribute__((ext_vector_type(32)));
    const uint8 parts[8] = {a.lo, a.hi, b.lo, b.hi, c.lo, c.hi, d.lo, d.hi};
    const uint8 twice = (uint8)(as_uint4(places), as_uint4(places - (uchar)16));
    offsets within = __builtin_astype(twice, offsets);
    uint8 found = 0;
#pragma unroll
    for (int i = 0; i < 8; i++, within -= (uchar)32) {
        const offsets picks = __builtin_elementwise_add_sat(within, (offsets)(0x70));
        found |= as_uint8(dn_vpshufb(
            __builtin_astype(parts[i], dn_bytes), __builtin_astype(picks, dn_bytes)));
    }
    return as_uchar16(found.lo | found.hi);
}
