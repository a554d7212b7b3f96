// Shares the process's cores among the calls that run on their callers' threads.
//
// A *caller* starts on its run at once. *Helpers* are threads of the CPU runtime, which a launch
// sends into `Crew::help`. They join any run that has a vacancy, and linger briefly for the next,
// so a series of calls needs few launches. Callers and helpers together keep to `limit`, and a
// helper gives way to a caller.
#pragma once

#include <condition_variable>
#include <deque>
#include <optional>

#include "dispatcher.hpp"

namespace dn {

// Where helpers come from.
struct HelperSource {
    void *queue; // out of order, so that a launch does not wait for earlier helpers to leave
    void *dispatcher;
    size_t threads; // that the runtime has for a launch that nobody waits for
};

// A run that helpers can find. Desks are reused and never freed, so helpers need no lock.
class Desk {
  public:
    Run run;
    Desk *next = nullptr;
    bool has_caller = false; // under the crew's lock

    // A helper that was held up may still be here, long after the run is over.
    bool is_free() const { return !has_caller && !has_visitors(); }

    bool has_visitors() const { return door.load() % VACANCY > 0; }

    void open() {
        if (is_taken.size() < run.workers) is_taken = std::vector<std::atomic<bool>>(run.workers);
        for (size_t i = 0; i < run.workers; ++i) is_taken[i].store(i == 0, std::memory_order_relaxed);
        door.store(OPEN + (run.workers - 1) * VACANCY, std::memory_order_release);
    }

    void close() { door &= ~OPEN; }

    // False if there is no vacancy. A helper keeps its number if it can, and with it the jobs whose
    // data its core has cached.
    template <class GoesOn> bool visit(size_t &worker, GoesOn goes_on) {
        uint64_t seen = door.load();
        do {
            if (seen < OPEN + VACANCY) return false;
        } while (!door.compare_exchange_weak(seen, seen - VACANCY + 1));
        while (worker >= run.workers || is_taken[worker].exchange(true))
            worker = (worker + 1) % run.workers;
        if (!run.work(worker, goes_on)) {
            is_taken[worker] = false;
            door += VACANCY;
        }
        door -= 1;
        return true;
    }

  private:
    static constexpr uint64_t VACANCY = uint64_t(1) << 32, OPEN = uint64_t(1) << 63;
    std::vector<std::atomic<bool>> is_taken;   // for each worker's number
    alignas(64) std::atomic<uint64_t> door{0}; // the vacancies, and in the low half the visitors
};

class Crew {
  public:
    static Crew &get() {
        static Crew &crew = *new Crew; // never freed, since daemon threads may outlive the exit
        return crew;
    }

    // A caller's part of the cores. The constructor waits for it, in the order of the callers.
    class Turn {
      public:
        Turn(size_t workers, double expected_seconds, size_t limit, const HelperSource &source)
            : workers(workers), cores(workers < limit ? workers : 1), source(source),
              repays_launch(expected_seconds > MIN_SECONDS_FOR_LAUNCH) {
            crew.enter(*this, std::max(limit, workers));
        }
        ~Turn() {
            crew.leave(*this);
            if (arrivals_before_launch) crew.await_arrival(*arrivals_before_launch);
        }

        const Run &run(const Call &call) {
            desk->run.fill(call);
            if (workers > 1) desk->open();
            desk->run.work(0, [&] {
                if (desk->has_visitors()) offer_core();
                if (workers > 1 && repays_launch && crew.lacks_helpers)
                    crew.recruit(std::unique_lock(crew.lock), *this);
                return true;
            });
            if (workers > 1) desk->close();
            return desk->run;
        }

      private:
        friend Crew;
        Crew &crew = get();
        // A call of all cores reserves just one, and has as many helpers as other calls leave.
        const size_t workers, cores;
        const HelperSource &source;
        bool repays_launch;
        Desk *desk = nullptr;
        std::optional<size_t> arrivals_before_launch; // if this turn has launched helpers
    };

    // Gives the runtime its threads back, if they only linger.
    void dismiss() {
        std::lock_guard held(lock);
        if (callers == 0 && helpers + coming > 0) end_shift();
    }

    // For the exit of the process, when no new caller can come.
    void disband(const std::vector<void *> &helpers_queues) {
        std::unique_lock held(lock);
        core_freed.wait(held, [&] { return callers == 0; });
        end_shift();
        held.unlock();
        try {
            for (void *queue : helpers_queues) wait(queue);
        } catch (const std::exception &) { // nobody is left to tell
        }
    }

  private:
    static constexpr double LINGER_SECONDS = 200e-6;
    // A shorter run is over before a sleeping thread has woken.
    static constexpr double MIN_SECONDS_FOR_LAUNCH = 80e-6;
    // Other work on the device needs the runtime's threads too, so helpers are replaced this often.
    static constexpr double SHIFT_SECONDS = 20e-3;
    // A caller that has just left is likely to come back, so no helper takes its core for this long.
    static constexpr double RETURN_SECONDS = 500e-6;
    static constexpr double MOST_SECONDS_TO_ARRIVE = 2e-3;

    struct Waiter {
        size_t cores;
        bool is_admitted = false;
        std::condition_variable admitted;
    };

    std::mutex lock;
    std::condition_variable core_freed;
    std::deque<Waiter *> line;
    size_t limit = 1;
    size_t callers = 0, reserved = 0; // those who are admitted, and their cores
    size_t wanted = 0;                // the helpers that the callers could use
    size_t helpers = 0, coming = 0;   // of this shift: those who have arrived, and the others
    size_t leaving = 0;               // of earlier shifts
    size_t recent_callers = 0;
    double recent_until = 0, shift_ends = 0;
    double latest_end = 0; // of a run for several workers

    // These are read without the lock, and seldom change.
    alignas(64) std::atomic<Desk *> desks{nullptr};
    std::atomic<size_t> shift{0}, arrivals{0};
    std::atomic<bool> is_crowded{false}, lacks_helpers{false};

    void enter(Turn &turn, size_t new_limit) {
        std::unique_lock held(lock);
        turn.desk = free_desk();
        limit = new_limit;
        if (line.empty() && has_room(turn.cores)) {
            admit(turn.cores);
        } else {
            Waiter waiter{turn.cores};
            line.push_back(&waiter);
            waiter.admitted.wait(held, [&] { return waiter.is_admitted; });
        }
        wanted += turn.workers - 1;
        publish();
        core_freed.wait(held, [&] { return !is_crowded; });
        if (turn.workers == 1) return;
        // In a series of short calls, the later ones repay the launch.
        turn.repays_launch = turn.repays_launch || seconds_now() < latest_end + LINGER_SECONDS;
        if (turn.repays_launch) recruit(std::move(held), turn);
    }

    void leave(Turn &turn) {
        std::lock_guard held(lock);
        if (callers > 1) note_callers();
        if (turn.workers > 1) latest_end = seconds_now();
        turn.desk->has_caller = false;
        --callers;
        reserved -= turn.cores;
        wanted -= turn.workers - 1;
        for (; !line.empty() && has_room(line.front()->cores); line.pop_front()) {
            admit(line.front()->cores);
            line.front()->is_admitted = true;
            line.front()->admitted.notify_one();
        }
        publish();
    }

    bool has_room(size_t cores) const { return reserved == 0 || reserved + cores <= limit; }

    void admit(size_t cores) {
        ++callers;
        reserved += cores;
    }

    void note_callers() {
        const double now = seconds_now();
        if (callers < recent_callers && now < recent_until) return;
        recent_callers = callers;
        recent_until = now + RETURN_SECONDS;
    }

    Desk *free_desk() {
        Desk *desk = desks;
        while (desk && !desk->is_free()) desk = desk->next;
        if (!desk) {
            desk = new Desk;
            desk->next = desks;
            desks = desk;
        }
        desk->has_caller = true;
        return desk;
    }

    // The helpers that fit beside so many callers. Between its calls, a caller needs a core too.
    size_t room_beside(size_t others) const { return limit - std::clamp<size_t>(others, 1, limit); }

    void publish() {
        const bool crowded = helpers + leaving > room_beside(callers);
        const bool lacks = helpers + leaving + coming < std::min(wanted, room_beside(callers));
        if (is_crowded != crowded) is_crowded = crowded;
        if (lacks_helpers != lacks) lacks_helpers = lacks;
        if (!crowded) core_freed.notify_all();
    }

    void end_shift() {
        ++shift;
        leaving += helpers;
        helpers = coming = 0;
        publish();
    }

    void recruit(std::unique_lock<std::mutex> held, Turn &turn) {
        const HelperSource &source = turn.source;
        const double now = seconds_now();
        if (now > shift_ends && helpers + coming > 0) end_shift();
        if (helpers + coming == 0) shift_ends = now + SHIFT_SECONDS;
        const size_t expected = std::max(callers, now < recent_until ? recent_callers : 0);
        const size_t most = std::min({wanted, room_beside(expected), source.threads});
        if (most <= helpers + coming) return;
        const size_t count = most - helpers - coming, own_shift = shift;
        coming += count;
        publish();
        held.unlock();
        try {
            const size_t before = arrivals;
            launch_threads(source.queue, source.dispatcher, count, help, own_shift);
            turn.arrivals_before_launch = before;
        } catch (const std::exception &) { // the caller can finish alone, and the next shift retries
        }
    }

    // The runtime calls `getenv` as it starts a launch, which can crash if the caller has returned
    // and is changing the environment. Nearly always a helper has arrived long before this.
    void await_arrival(size_t before) const {
        const double end = seconds_now() + MOST_SECONDS_TO_ARRIVE;
        while (arrivals == before && seconds_now() < end) sched_yield();
    }

    static void help(size_t own_shift, long) {
        Crew &crew = get();
        ++crew.arrivals;
        if (crew.arrives(own_shift)) crew.serve(own_shift);
    }

    void serve(size_t own_shift) {
        thread_local size_t worker = 1;
        bool has_left = false;
        auto stays = [&] {
            offer_core();
            if (!has_left && (shift != own_shift || is_crowded)) has_left = leaves(own_shift, false);
            return !has_left;
        };
        double idle_since = seconds_now();
        while (stays()) {
            Desk *desk = desks;
            while (desk && !desk->visit(worker, stays)) desk = desk->next;
            const double now = seconds_now();
            const bool is_idle = !desk && now > idle_since + LINGER_SECONDS;
            if (is_idle && leaves(own_shift, true)) return;
            if (desk || is_idle) idle_since = now;
            _mm_pause();
        }
    }

    bool arrives(size_t own_shift) {
        std::lock_guard held(lock);
        if (shift != own_shift) return false;
        const bool fits = helpers + leaving < room_beside(callers);
        --coming;
        helpers += fits;
        publish();
        return fits;
    }

    // A caller may have counted on this helper just now, so the lock decides.
    bool leaves(size_t own_shift, bool is_idle) {
        std::lock_guard held(lock);
        if (shift != own_shift) --leaving;
        else if (is_crowded || (is_idle && helpers > wanted)) --helpers;
        else return false;
        publish();
        return true;
    }
};

} // namespace dn
