/* Whole cache lines and plain addresses, for the kernels that feed AMX. It follows cpu.cl. */

#define dn_address(p) ((long)(size_t)(p))

#ifdef DN_X86
#define dn_prefetch_to_write(p) __builtin_prefetch(p, 1, 3)
#else
#define dn_prefetch_to_write(p)
#endif

/* Copies 64 bytes, and flips the bits of `flips` in each word. */
static inline void dn_copy_line(global void *to, const global void *from, long flips) {
    typedef uint16 __attribute__((aligned(1))) line;
    *(global line *)to = *(const global line *)from ^ (uint)flips;
}
