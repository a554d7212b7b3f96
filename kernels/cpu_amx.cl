/* AMX's instructions, by the compiler's own names and with their signatures in Clang 22 and 23. They
   are macros, since a tile's number must be a constant. `state` starts with the 64 bytes of the tiles'
   configuration; only the emulation uses the rest. `_runtime/amx.py` decides whether they may run. */

void dn_ldtilecfg(private void *) __asm("llvm.x86.ldtilecfg");
void dn_tilerelease(void) __asm("llvm.x86.tilerelease");
void dn_tilezero(char) __asm("llvm.x86.tilezero");
void dn_tileloadd(char, private void *, long) __asm("llvm.x86.tileloadd64");
void dn_tileloaddt1(char, private void *, long) __asm("llvm.x86.tileloaddt164");
void dn_tilestored(char, private void *, long) __asm("llvm.x86.tilestored64");
void dn_tdpbf16ps(char, char, char) __asm("llvm.x86.tdpbf16ps");
void dn_tdpbusd(char, char, char) __asm("llvm.x86.tdpbusd");
void dn_tdpbsud(char, char, char) __asm("llvm.x86.tdpbsud");

/* The CPU has one address space, and these functions know it as the private one. */
static inline private void *dn_amx_address(size_t address) { return (private void *)address; }

#define dn_amx_configure(state) dn_ldtilecfg(state)
#define dn_amx_release(state) dn_tilerelease()
#define dn_amx_zero(state, tile) dn_tilezero(tile)
#define dn_amx_load(state, tile, p, stride) dn_tileloadd(tile, dn_amx_address((size_t)(p)), stride)
#define dn_amx_stream(state, tile, p, stride) \
    dn_tileloaddt1(tile, dn_amx_address((size_t)(p)), stride)
#define dn_amx_store(state, tile, p, stride) dn_tilestored(tile, p, stride)
#define dn_amx_dot_bf16(state, c, a, b) dn_tdpbf16ps(c, a, b)
#define dn_amx_dot_bytes(state, c, a, b) dn_tdpbusd(c, a, b)
#define dn_amx_dot_signed_bytes(state, c, a, b) dn_tdpbsud(c, a, b)
