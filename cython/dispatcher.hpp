// Runs all of a program's CPU kernels with no launch between them.
//
// A launch costs about 6 us, and hands its work-groups to whichever threads are free. Here each
// thread stays in `Run::work`, which calls each kernel's work function in turn. So a step costs a
// few atomic operations, and a thread finds the part of an array that it wrote in the step before
// still in its own cache.
#pragma once

#include <immintrin.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <map>

#include "sycl_calls.hpp"

namespace dn {

using WorkFunction = void (*)(const void *arguments, long worker);

inline double seconds_now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Where another process shares this core, Linux gives it its turn sooner or later. If that happens
// in the middle of a job, all workers wait for milliseconds. So a worker offers the core between
// steps, when the others can go on without it, before its own time slice is over.
inline void offer_core() {
    constexpr double SECONDS_BETWEEN_OFFERS = 1e-3;
    thread_local double latest = 0;
    if (seconds_now() < latest + SECONDS_BETWEEN_OFFERS) return;
    sched_yield();
    latest = seconds_now();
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

// Has so many of the runtime's threads call `function(argument, their number)`.
// `dispatcher` is the kernel of kernels/cpu_dispatcher.cl.
inline void launch_threads(void *queue, void *dispatcher, size_t threads,
                           void (*function)(size_t, long), size_t argument) {
    const size_t call[] = {reinterpret_cast<size_t>(function), argument};
    std::string scalars(reinterpret_cast<const char *>(call), sizeof call);
    enqueue(queue, {dispatcher, {}, {}, scalars, true, {threads, 1, 1}, {1, 1, 1}}, {});
}

// A program with the arrays of one call. The launches' slots count the arguments, then the arena,
// and then the constants, of which the first stands for the job counters.
struct Call {
    const std::vector<Launch> *launches;
    const std::vector<WorkFunction> *functions;
    const std::vector<size_t> *arguments, *constants;
    size_t arena;
    bool is_timed = false;

    size_t workers() const {
        size_t most = 1;
        for (const Launch &launch : *launches) most = std::max(most, launch.global[0]);
        return most;
    }
};

// The steps of one call, which up to `workers` threads go through. Any one of them can finish it.
class Run {
  public:
    size_t workers = 1;

    // No thread may be at work. The memory of the call before is used again.
    void fill(const Call &call) {
        const std::vector<Launch> &launches = *call.launches;
        size_t lines = 0;
        for (const Launch &launch : launches) lines += argument_lines(launch) + counter_lines(launch);
        if (memory.size() < lines) memory = std::vector<Line>(lines);
        if (steps.size() < launches.size()) steps = std::vector<Step>(launches.size());
        count = launches.size();
        workers = call.workers();
        is_timed = call.is_timed;
        Line *free = memory.data();
        for (size_t i = 0; i < count; ++i) {
            steps[i].visits.store(0, std::memory_order_relaxed);
            steps[i].function = (*call.functions)[i];
            steps[i].arguments = free;
            steps[i].workers = launches[i].global[0];
            free = write_arguments(call, launches[i], free);
        }
    }

    // No two threads may have the same `worker` at once. After each step this thread asks
    // `goes_on()`. It gives true if all steps are over.
    template <class GoesOn> bool work(size_t worker, GoesOn goes_on) {
        for (size_t i = 0; i < count; ++i) {
            if (i > 0 && !goes_on()) return false;
            Step &step = steps[i];
            uint64_t visits = step.visits.load();
            while (visits < step.workers && !step.visits.compare_exchange_weak(visits, visits + 1)) {}
            if (visits < step.workers) {
                // A step for fewer workers than there are threads goes to those that come first.
                step.function(step.arguments, step.workers == workers ? worker : visits);
                if (is_timed) step.finished = seconds_now();
                visits = step.visits += LEFT;
            }
            for (int spins = 0; !is_over(visits); visits = step.visits.load()) {
                if (spins < SPINS_BEFORE_YIELD) _mm_pause(), ++spins;
                else sched_yield();
            }
        }
        return true;
    }

    // Of a timed run that is over.
    std::vector<double> step_seconds(double start) const {
        std::vector<double> seconds;
        for (size_t i = 0; i < count; ++i)
            seconds.push_back(steps[i].finished - (i ? steps[i - 1].finished.load() : start));
        return seconds;
    }

  private:
    struct alignas(64) Line {
        char bytes[64];
    };

    // Nothing promises that all threads run at once, so no thread ever waits for one to arrive.
    // A thread leaves a step only once all its jobs are claimed, and from then on nobody enters.
    // So the step is over when all who entered have left.
    struct alignas(64) Step {
        std::atomic<uint64_t> visits{0}; // how many have left, and in the low half how many entered
        WorkFunction function;
        const void *arguments;
        uint64_t workers;
        std::atomic<double> finished;
    };
    static constexpr uint64_t LEFT = uint64_t(1) << 32;
    static constexpr int SPINS_BEFORE_YIELD = 4096;

    std::vector<Step> steps;
    size_t count = 0;         // of the steps that this call uses
    std::vector<Line> memory; // each step's arguments, and then its counters
    bool is_timed = false;

    static size_t argument_lines(const Launch &launch) {
        return (launch.scalars.size() + sizeof(Line) - 1) / sizeof(Line);
    }

    static size_t counter_lines(const Launch &launch) { return launch.global[0] + 1; }

    static bool is_over(uint64_t visits) { return visits >= LEFT && visits / LEFT == visits % LEFT; }

    // Each step gets job counters of its own: a thread that misses a step does not count as
    // finished there, so nobody would clear shared ones. It gives the end of what it has written.
    static Line *write_arguments(const Call &call, const Launch &launch, Line *to) {
        Line *counters = to + argument_lines(launch);
        std::memset(counters, 0, counter_lines(launch) * sizeof(Line));
        std::memcpy(to, launch.scalars.data(), launch.scalars.size());
        const size_t arena_slot = call.arguments->size();
        for (size_t i = 0; i < launch.slots.size(); ++i) {
            const size_t slot = launch.slots[i];
            size_t address = slot < arena_slot        ? (*call.arguments)[slot]
                             : slot == arena_slot     ? call.arena
                             : slot == arena_slot + 1 ? reinterpret_cast<size_t>(counters)
                                                      : (*call.constants)[slot - arena_slot - 1];
            address += launch.offsets[i];
            std::memcpy(reinterpret_cast<size_t *>(to) + i, &address, sizeof address);
        }
        return counters + counter_lines(launch);
    }
};

// How long a program's latest run took. A queued run may report that after the program is gone.
class LatestSeconds {
  public:
    double get() const { return seconds->load(std::memory_order_relaxed); }
    void set(double taken) const { seconds->store(taken, std::memory_order_relaxed); }

  private:
    std::shared_ptr<std::atomic<double>> seconds = std::make_shared<std::atomic<double>>(HUGE_VAL);
};

// A run that is one launch on the device's queue. It must live until that has finished.
class QueuedRun {
  public:
    QueuedRun(const Call &call, const LatestSeconds &latest) : latest(latest) { run.fill(call); }

    void submit(void *queue, std::mutex &lock, void *dispatcher) {
        std::lock_guard<std::mutex> held(lock);
        launch_threads(queue, dispatcher, run.workers, work, reinterpret_cast<size_t>(this));
    }

  private:
    Run run;
    LatestSeconds latest;
    std::atomic<bool> has_begun{false};

    static void work(size_t address, long worker) {
        auto &self = *reinterpret_cast<QueuedRun *>(address);
        const bool is_first = !self.has_begun.exchange(true);
        const double start = seconds_now();
        self.run.work(worker, [&] {
            if (self.run.workers > 1) offer_core();
            return true;
        });
        if (is_first) self.latest.set(seconds_now() - start);
    }
};

} // namespace dn
