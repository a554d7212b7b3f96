// Runs all of a program's CPU kernels inside one launch.
//
// A launch costs about 6 us, and hands its work-groups to whichever threads are free. Here the
// runtime's threads stay in one kernel, which calls `dispatch`, which calls each kernel's work
// function in turn. So a step costs a few atomic operations, and a thread finds the part of an
// array that it wrote in the step before still in its own cache.
#pragma once

#include <immintrin.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>

#include "sycl_calls.hpp"

namespace dn {

using WorkFunction = void (*)(const void *arguments, long worker);

// Only a run this short may be quicker on one thread with no launch than on all threads.
constexpr double SHORT_RUN_SECONDS = 50e-6;

inline double seconds_now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A kernel that is launched with a second dimension only stores the address of its work function.
inline std::vector<WorkFunction> work_functions(void *queue, const std::vector<Launch> &launches) {
    std::map<void *, WorkFunction> found;
    for (Launch query : launches) {
        if (found.count(query.kernel)) continue;
        query.slots = {0};
        query.offsets = {0};
        query.global[0] = 1;
        query.global[1] = 2;
        enqueue(queue, query, {reinterpret_cast<size_t>(&found[query.kernel])});
    }
    wait(queue);
    std::vector<WorkFunction> functions;
    for (const Launch &launch : launches) functions.push_back(found[launch.kernel]);
    return functions;
}

// One run of a program. It must live until its launch has finished.
class Dispatch {
  public:
    using Clock = std::chrono::steady_clock;

    // Each step gets job counters of its own, in place of the buffer in `counter_slot`: a thread
    // that misses a step does not count as finished there, so nobody would clear shared ones.
    Dispatch(const std::vector<Launch> &launches, const std::vector<WorkFunction> &functions,
             const std::vector<size_t> &pointers, size_t counter_slot, bool is_timed)
        : steps(launches.size()), is_timed(is_timed) {
        size_t lines = 0;
        for (const Launch &launch : launches) lines += argument_lines(launch) + launch.global[0] + 1;
        memory.resize(lines);
        Line *free = memory.data();
        for (size_t i = 0; i < launches.size(); ++i) {
            const Launch &launch = launches[i];
            Line *counters = free + argument_lines(launch);
            std::memcpy(free, launch.scalars.data(), launch.scalars.size());
            auto addresses = reinterpret_cast<size_t *>(free);
            for (size_t j = 0; j < launch.slots.size(); ++j)
                addresses[j] = launch.slots[j] == counter_slot
                                   ? reinterpret_cast<size_t>(counters)
                                   : pointers[launch.slots[j]] + launch.offsets[j];
            steps[i].function = functions[i];
            steps[i].arguments = free;
            steps[i].workers = launch.global[0];
            threads = std::max(threads, launch.global[0]);
            free = counters + launch.global[0] + 1;
        }
    }

    // `kernel` is that of kernels/cpu_dispatcher.cl.
    void submit(void *queue, std::mutex &lock, void *kernel) {
        const size_t call[] = {reinterpret_cast<size_t>(&dispatch), reinterpret_cast<size_t>(this)};
        std::string scalars(reinterpret_cast<const char *>(call), sizeof call);
        std::lock_guard<std::mutex> held(lock);
        started = Clock::now();
        enqueue(queue, {kernel, {}, {}, scalars, true, {threads, 1, 1}, {1, 1, 1}}, {});
    }

    // With no launch. The runtime's threads have the default floating-point mode, and so must this.
    void run_here() {
        on_large_stack([&] {
            const unsigned callers_mode = _mm_getcsr();
            _mm_setcsr(DEFAULT_FLOAT_MODE);
            started = Clock::now();
            dispatch(this, 0);
            _mm_setcsr(callers_mode);
        });
    }

    // Of a timed run that has finished.
    std::vector<double> seconds() const {
        std::vector<double> found;
        Clock::time_point before = started;
        for (const Step &step : steps) {
            found.push_back(std::chrono::duration<double>(step.finished - before).count());
            before = step.finished;
        }
        return found;
    }

  private:
    struct alignas(64) Line {
        char bytes[64] = {};
    };

    // Nothing promises that all threads run at once, so no thread ever waits for one to arrive.
    // A thread leaves a step only once all its jobs are claimed, and from then on nobody enters.
    // So the step is over when all who entered have left.
    struct alignas(64) Step {
        std::atomic<uint64_t> visits{0}; // how many have left, and in the low half how many entered
        WorkFunction function;
        const void *arguments;
        uint64_t workers;
        Clock::time_point finished;
    };
    static constexpr uint64_t LEFT = uint64_t(1) << 32;
    static constexpr unsigned DEFAULT_FLOAT_MODE = 0x1f80; // to nearest, with subnormals, no traps
    static constexpr int SPINS_BEFORE_YIELD = 4096;

    std::vector<Step> steps;
    std::vector<Line> memory; // each step's arguments, and then its counters
    size_t threads = 1;
    bool is_timed;
    Clock::time_point started;

    static size_t argument_lines(const Launch &launch) {
        return (launch.scalars.size() + sizeof(Line) - 1) / sizeof(Line);
    }

    static bool is_over(uint64_t visits) { return visits >= LEFT && visits / LEFT == visits % LEFT; }

    static void dispatch(Dispatch *run, long thread) {
        for (Step &step : run->steps) {
            uint64_t visits = step.visits.load();
            while (visits < step.workers && !step.visits.compare_exchange_weak(visits, visits + 1)) {}
            if (visits < step.workers) {
                // A step for fewer workers than there are threads goes to those that come first.
                step.function(step.arguments, step.workers == run->threads ? thread : visits);
                visits = step.visits += LEFT;
                if (run->is_timed && is_over(visits)) step.finished = Clock::now();
            }
            for (int spins = 0; !is_over(visits); visits = step.visits.load()) {
                if (spins < SPINS_BEFORE_YIELD) _mm_pause(), ++spins;
                else sched_yield();
            }
        }
    }
};

} // namespace dn
