// The calls into SYCL and OpenCL. dpctl's handles are pointers to SYCL's own objects; its C
// functions for building and launching would drop the compiler's log and the cause of an error.
#pragma once

#include "large_stack.hpp"

#include <sycl/backend/opencl.hpp>
#include <sycl/sycl.hpp>

#include <chrono>
#include <cstring>
#include <future>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace dn {

struct Launch {
    void *kernel;               // a sycl::kernel
    std::vector<size_t> slots;  // for each buffer, which of a run's pointers leads to its memory
    std::vector<ptrdiff_t> offsets; // and how many bytes into that memory it lies
    std::string scalars;        // its last argument
    bool takes_addresses;       // the buffers are passed as addresses at the start of `scalars`
    size_t global[3], local[3]; // in OpenCL's order
};

namespace detail {

constexpr auto opencl = sycl::backend::opencl;
template <class T> using Owned = std::unique_ptr<T, cl_int (*)(T *)>;

inline void check(cl_int status, const char *call) {
    if (status == CL_OUT_OF_HOST_MEMORY) throw std::bad_alloc();
    if (status != CL_SUCCESS)
        throw std::runtime_error(std::string(call) + " gave error " + std::to_string(status));
}

// The answer to one of OpenCL's queries: first for its size, then for its bytes.
template <class Query> std::string answer(Query query, const char *call) {
    size_t size = 0;
    check(query(0, nullptr, &size), call);
    std::string bytes(size, '\0');
    check(query(size, bytes.data(), nullptr), call);
    return bytes;
}

// The OpenCL side of a queue. `get_native` retains what it returns.
struct Compiler {
    sycl::queue &queue;
    Owned<_cl_context> context{sycl::get_native<opencl>(queue.get_context()), clReleaseContext};
    Owned<_cl_device_id> device{sycl::get_native<opencl>(queue.get_device()), clReleaseDevice};

    void build(cl_program program, const std::string &options) {
        cl_device_id id = device.get();
        cl_int status;
        on_large_stack([&] {
            status = clBuildProgram(program, 1, &id, options.c_str(), nullptr, nullptr);
        });
        if (status == CL_SUCCESS) return;
        auto log = [&](size_t room, void *to, size_t *size) {
            return clGetProgramBuildInfo(program, id, CL_PROGRAM_BUILD_LOG, room, to, size);
        };
        throw std::runtime_error(answer(log, "clGetProgramBuildInfo"));
    }
};

} // namespace detail

inline std::string compile(void *queue, const std::string &source, const std::string &options) {
    using namespace detail;
    Compiler compiler{*static_cast<sycl::queue *>(queue)};
    const char *text = source.c_str();
    cl_int status;
    Owned<_cl_program> program{
        clCreateProgramWithSource(compiler.context.get(), 1, &text, nullptr, &status),
        clReleaseProgram};
    check(status, "clCreateProgramWithSource");
    compiler.build(program.get(), options);

    // There is a binary for each of the program's devices, and a driver may fill more than ours.
    auto info = [&](cl_program_info name) {
        return answer([&](size_t room, void *to, size_t *size) {
            return clGetProgramInfo(program.get(), name, room, to, size);
        }, "clGetProgramInfo");
    };
    std::string devices = info(CL_PROGRAM_DEVICES), sizes = info(CL_PROGRAM_BINARY_SIZES);
    std::string binary;
    std::vector<char *> places(devices.size() / sizeof(cl_device_id), nullptr);
    for (size_t i = 0; i < places.size(); ++i) {
        if (reinterpret_cast<const cl_device_id *>(devices.data())[i] != compiler.device.get()) continue;
        binary.resize(reinterpret_cast<const size_t *>(sizes.data())[i]);
        places[i] = binary.data();
    }
    if (binary.empty()) throw std::runtime_error("the driver gave no binary for this device");
    check(clGetProgramInfo(program.get(), CL_PROGRAM_BINARIES, places.size() * sizeof(char *),
                           places.data(), nullptr), "clGetProgramInfo");
    return binary;
}

inline void *load(void *queue, const std::string &binary, const std::string &options,
                  const std::string &name) {
    using namespace detail;
    Compiler compiler{*static_cast<sycl::queue *>(queue)};
    auto bytes = reinterpret_cast<const unsigned char *>(binary.data());
    size_t size = binary.size();
    cl_device_id id = compiler.device.get();
    cl_int status;
    Owned<_cl_program> program{
        clCreateProgramWithBinary(compiler.context.get(), 1, &id, &size, &bytes, nullptr, &status),
        clReleaseProgram};
    check(status, "clCreateProgramWithBinary");
    compiler.build(program.get(), options);
    Owned<_cl_kernel> kernel{clCreateKernel(program.get(), name.c_str(), &status), clReleaseKernel};
    check(status, "clCreateKernel");
    return new sycl::kernel(sycl::make_kernel<opencl>(kernel.get(), compiler.queue.get_context()));
}

inline std::string device_info(void *device, unsigned parameter) {
    using namespace detail;
    Owned<_cl_device_id> id{sycl::get_native<opencl>(*static_cast<sycl::device *>(device)),
                            clReleaseDevice};
    return answer([&](size_t room, void *to, size_t *size) {
        return clGetDeviceInfo(id.get(), parameter, room, to, size);
    }, "clGetDeviceInfo");
}

inline void wait(void *queue) {
    on_large_stack([&] { static_cast<sycl::queue *>(queue)->wait_and_throw(); });
}

inline void copy(void *queue, size_t to, size_t from, size_t size) {
    static_cast<sycl::queue *>(queue)->memcpy(reinterpret_cast<void *>(to),
                                              reinterpret_cast<void *>(from), size);
    wait(queue);
}

inline void bind(sycl::handler &handler, const Launch &launch, const std::vector<size_t> &pointers) {
    std::string scalars = launch.scalars;
    int index = 0;
    for (size_t i = 0; i < launch.slots.size(); ++i) {
        void *pointer = reinterpret_cast<void *>(pointers[launch.slots[i]] + launch.offsets[i]);
        if (launch.takes_addresses) std::memcpy(&scalars[i * sizeof pointer], &pointer, sizeof pointer);
        else handler.set_arg(index++, pointer);
    }
    handler.set_arg(index, sycl::ext::oneapi::experimental::raw_kernel_arg(scalars.data(), scalars.size()));
    const size_t *global = launch.global, *local = launch.local; // SYCL reverses the dimensions
    handler.parallel_for(sycl::nd_range<3>({global[2], global[1], global[0]},
                                           {local[2], local[1], local[0]}),
                         *static_cast<sycl::kernel *>(launch.kernel));
}

inline void enqueue(void *queue, const Launch &launch, const std::vector<size_t> &pointers) {
    sycl::ext::oneapi::experimental::submit( // the queue is in order, so no event is needed
        *static_cast<sycl::queue *>(queue),
        [&](sycl::handler &handler) { dn::bind(handler, launch, pointers); });
}

// Programs share an arena, so the lock keeps other threads' launches from coming between these.
inline void submit(void *queue, std::mutex &lock, const std::vector<Launch> &launches,
                   const std::vector<size_t> &pointers) {
    std::lock_guard<std::mutex> held(lock);
    for (const Launch &launch : launches) enqueue(queue, launch, pointers);
}

// The seconds that each launch takes, when it is waited for before the next is submitted.
inline std::vector<double> time_each(void *queue, std::mutex &lock,
                                     const std::vector<Launch> &launches,
                                     const std::vector<size_t> &pointers) {
    using Clock = std::chrono::steady_clock;
    std::lock_guard<std::mutex> held(lock);
    std::vector<double> seconds;
    wait(queue);
    for (const Launch &launch : launches) {
        auto start = Clock::now();
        enqueue(queue, launch, pointers);
        wait(queue);
        seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
    return seconds;
}

// Sleeps until an OpenCL queue has finished. In `wait`, the caller joins the CPU runtime's
// workers, and whichever of them has no work spins on a core of its own.
inline void sleep_until_finished(void *queue) {
    using namespace detail;
    Owned<_cl_command_queue> native{sycl::get_native<opencl>(*static_cast<sycl::queue *>(queue)),
                                    clReleaseCommandQueue};
    cl_event event;
    check(clEnqueueMarkerWithWaitList(native.get(), 0, nullptr, &event), "clEnqueueMarker");
    Owned<_cl_event> marker{event, clReleaseEvent};
    auto finished = new std::promise<void>; // the callback may outlive this call, so it owns this
    auto future = finished->get_future();
    auto wake = [](cl_event, cl_int, void *promise) {
        std::unique_ptr<std::promise<void>>(static_cast<std::promise<void> *>(promise))->set_value();
    };
    check(clSetEventCallback(event, CL_COMPLETE, wake, finished), "clSetEventCallback");
    check(clFlush(native.get()), "clFlush");
    future.wait();
}

} // namespace dn
