// The CPU runtime runs kernels on the thread that waits for them, so their private arrays lie on
// that thread's stack. Its compiler recurses on the caller's stack too. A thread whose stack is
// too small for either hands the call to a helper thread.
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <cstdint>
#include <future>
#include <system_error>

namespace dn {

namespace detail {

constexpr size_t needed_stack = 1536 * 1024;
constexpr size_t helper_stack = 8 * 1024 * 1024;

// The lowest address of this thread's stack, or 0 if the system does not say.
inline uintptr_t stack_limit() {
    pthread_attr_t attributes;
    void *limit = nullptr;
    size_t size;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &limit, &size);
        pthread_attr_destroy(&attributes);
    }
    return reinterpret_cast<uintptr_t>(limit);
}

// Runs tasks for one other thread, and ends with it.
class HelperThread {
public:
    HelperThread() {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, helper_stack);
        int error = pthread_create(&thread, &attributes, serve, this);
        pthread_attr_destroy(&attributes);
        if (error) throw std::system_error(error, std::generic_category(), "pthread_create");
    }

    ~HelperThread() {
        if (getpid() != process) return; // a forked child does not inherit the helper
        hand_over({});
        pthread_join(thread, nullptr);
    }

    void run(std::packaged_task<void()> task) {
        std::future<void> done = task.get_future();
        hand_over(std::move(task));
        done.get();
    }

private:
    // An empty task ends the helper.
    void hand_over(std::packaged_task<void()> task) {
        next = std::move(task);
        sem_post(&handed.count);
    }

    static void *serve(void *address) {
        auto &self = *static_cast<HelperThread *>(address);
        while (true) {
            if (sem_wait(&self.handed.count) != 0) continue; // interrupted by a signal
            std::packaged_task<void()> task = std::move(self.next);
            if (!task.valid()) return nullptr;
            task();
        }
    }

    struct Semaphore {
        sem_t count;
        Semaphore() { sem_init(&count, 0, 0); }
    } handed;
    std::packaged_task<void()> next;
    pid_t process = getpid();
    pthread_t thread;
};

inline HelperThread &own_helper() {
    thread_local HelperThread helper;
    return helper;
}

inline bool has_room() {
    thread_local const uintptr_t limit = stack_limit();
    return reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - limit >= needed_stack;
}

} // namespace detail

// Calls `work` and waits for it. What it throws reaches the caller.
template <class Work> void on_large_stack(Work work) {
    if (detail::has_room()) work();
    else detail::own_helper().run(std::packaged_task<void()>(work));
}

} // namespace dn
