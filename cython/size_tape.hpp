// Evaluates a plan's sizes for one call, and writes them into its launches.
#pragma once

#include <cmath>

#include "sycl_calls.hpp"

namespace dn {

// In the order of `dnnlpy/_sizes/operators.py`.
enum SizeOperator { ADD, MUL, DIV, FLOOR_DIV, MIN, MAX, LESS, EQUAL, FLOOR, FLOAT32, SQRT };

struct SizeInstruction {
    int code, result, a, b;
};

inline double evaluated(int code, double a, double b) {
    switch (code) {
    case ADD: return a + b;
    case MUL: return a * b;
    case DIV: return a / b;
    case FLOOR_DIV: return std::floor(a / b);
    case MIN: return std::min(a, b);
    case MAX: return std::max(a, b);
    case LESS: return a < b;
    case EQUAL: return a == b;
    case FLOOR: return std::floor(a);
    case FLOAT32: return static_cast<float>(a);
    default: return std::sqrt(std::max(a, 0.0));
    }
}

// False if a value grew too large to be exact.
inline bool evaluate(const std::vector<SizeInstruction> &tape, std::vector<double> &slots) {
    for (const SizeInstruction &step : tape) {
        slots[step.result] = evaluated(step.code, slots[step.a], slots[step.b]);
        if (!(std::fabs(slots[step.result]) <= 0x1p52)) return false;
    }
    return true;
}

// A number of a launch that depends on the sizes. `kind` is 'o' for a buffer's offset, 'g' for the
// global size, and otherwise a scalar's code in Python's `struct`, with its byte in `place`.
struct Patch {
    size_t launch;
    char kind;
    size_t place, slot;
};

template <class T> void write_scalar(Launch &launch, size_t place, T value) {
    std::memcpy(&launch.scalars[place], &value, sizeof value);
}

inline void apply_patches(std::vector<Launch> &launches, const std::vector<Patch> &patches,
                          const std::vector<double> &slots) {
    for (const Patch &patch : patches) {
        Launch &launch = launches[patch.launch];
        const double value = slots[patch.slot];
        const auto whole = static_cast<int64_t>(value);
        switch (patch.kind) {
        case 'o': launch.offsets[patch.place] = whole; break;
        case 'g': launch.global[patch.place] = whole; break;
        case 'q': write_scalar(launch, patch.place, whole); break;
        case 'd': write_scalar(launch, patch.place, value); break;
        case 'f': write_scalar(launch, patch.place, static_cast<float>(value)); break;
        default: write_scalar(launch, patch.place, static_cast<uint32_t>(whole));
        }
    }
}

} // namespace dn
