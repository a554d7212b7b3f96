/* Workers that go through rounds together: see codegen/_cpu/recurrent/rounds.py. A part's word is
   2 r while it is free for round r, and 2 r + 1 while a worker has it. */

#ifdef DN_X86
/* x86 keeps loads in order, and stores too, so only the compiler has to be held back. */
#define dn_keep_order() __asm volatile("" ::: "memory")
#define dn_pause() __asm volatile("pause")
#else
#define dn_keep_order() mem_fence(CLK_GLOBAL_MEM_FENCE)
#define dn_pause()
#endif

/* 1 if the caller now has the part. Otherwise 0, once another worker has finished it. */
static inline int dn_claim_or_await(volatile global int *word, int round) {
    int now = *word;
    if (now == 2 * round) now = atomic_cmpxchg(word, now, now + 1);
    for (; now == 2 * round + 1; now = *word) dn_pause();
    dn_keep_order();
    return now == 2 * round;
}

static inline void dn_release(volatile global int *word, int round) {
    dn_keep_order();
    *word = 2 * round + 2;
}
