/* Adds to each lane the four products of its unsigned bytes in `a` and signed ones in `b`.

   No form of OpenCL C compiles to this instruction, so this names the compiler's own function, with
   the signature that it has in Clang 23. `_runtime/vnni.py` finds out whether that is safe. */

#define DN_VNNI(N, BYTES, BITS) \
    typedef char dn_char##BYTES __attribute__((ext_vector_type(BYTES))); \
    int##N dn_vpdpbusd##N(int##N, dn_char##BYTES, dn_char##BYTES) \
        __asm("llvm.x86.avx512.vpdpbusd." #BITS); \
    static inline int##N __attribute__((overloadable)) \
    dn_vnni_dot(int##N a, int##N b, int##N sums) { \
        return dn_vpdpbusd##N( \
            sums, __builtin_astype(a, dn_char##BYTES), __builtin_astype(b, dn_char##BYTES)); \
    }

DN_VNNI(8, 32, 256)
DN_VNNI(16, 64, 512)
