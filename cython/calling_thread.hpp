// Runs a program on the thread that calls it, beside other threads' calls.
#pragma once

#include "crew.hpp"

namespace dn {

// Memory for the temporaries of runs that may overlap. A run takes an arena only once it is its
// turn, so there are no more arenas than runs at a time.
class Arenas {
  public:
    // The arena that was used last is the likeliest to be in cache.
    class Loan {
      public:
        size_t address = 0; // stays 0 if no spare arena is large enough

        Loan(Arenas *from, size_t least) : from(from) {
            if (!from) return;
            std::lock_guard held(from->lock);
            auto &spare = from->spare;
            auto fits = [&](const Arena &arena) { return arena.size >= least; };
            const auto found = std::find_if(spare.rbegin(), spare.rend(), fits);
            if (found == spare.rend()) return;
            address = found->address;
            size = found->size;
            spare.erase(std::next(found).base());
        }

        ~Loan() {
            if (!address) return;
            std::lock_guard held(from->lock);
            from->spare.push_back({address, size});
        }

      private:
        Arenas *from;
        size_t size = 0;
    };

    // The new arena replaces all smaller spare ones. It gives the addresses that are not kept,
    // which include the new one if there are `most` without it.
    std::vector<size_t> add(size_t address, size_t size, size_t most) {
        std::lock_guard held(lock);
        std::vector<Arena> kept;
        std::vector<size_t> dropped;
        kept.reserve(count + 1); // so that giving one back never allocates
        for (const Arena &arena : spare) {
            if (arena.size < size) dropped.push_back(arena.address);
            else kept.push_back(arena);
        }
        if (count - dropped.size() < most) kept.insert(kept.begin(), {address, size});
        else dropped.push_back(address);
        count = count + 1 - dropped.size();
        spare.swap(kept);
        return dropped;
    }

  private:
    struct Arena {
        size_t address, size;
    };

    std::mutex lock;
    std::vector<Arena> spare;
    size_t count = 0; // those on loan too
};

// The runtime's threads have the default floating-point mode, and so must a caller at work.
class DefaultFloatMode {
  public:
    DefaultFloatMode() { _mm_setcsr(0x1f80); } // to nearest, with subnormals, no traps
    ~DefaultFloatMode() { _mm_setcsr(callers_mode); }

  private:
    const unsigned callers_mode = _mm_getcsr();
};

// False if nothing ran, because `arenas` had none of that size to spare. With `step_seconds`, it
// times each step.
inline bool run_now(Call call, Arenas *arenas, size_t arena_size, size_t limit,
                    const HelperSource &source, const LatestSeconds &latest,
                    std::vector<double> *step_seconds) {
    bool has_run = false;
    call.is_timed = step_seconds != nullptr;
    on_large_stack([&] {
        Crew::Turn turn(call.workers(), latest.get(), limit, source);
        const Arenas::Loan arena(arenas, arena_size);
        if (arenas && !arena.address) return;
        call.arena = arena.address;
        const DefaultFloatMode mode;
        const double start = seconds_now();
        const Run &run = turn.run(call);
        if (step_seconds) *step_seconds = run.step_seconds(start);
        latest.set(seconds_now() - start);
        has_run = true;
    });
    return has_run;
}

} // namespace dn
