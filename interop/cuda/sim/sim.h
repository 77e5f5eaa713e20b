// A stand-in for libcuda.so.1, for tests only.
//
// It is the least helpful driver that the manual allows: queued work runs only when the host waits
// for it, and whatever would be undefined on a GPU is reported as a violation.

#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

struct CUctx_st {
    int ordinal;
    bool is_active;
};

namespace sim {

constexpr int DEVICES = 2;

// ---- control.cpp

// A counter or a setting. Tests read and write both by name.
int64_t &value(const std::string &name);
void violation(const std::string &problem);

enum Needs { NOTHING, DRIVER, CONTEXT };

// Makes calls take turns, counts them, and fails those that a test or the state says must fail.
struct Call {
    Call(const char *name, Needs needs);
    std::lock_guard<std::mutex> turn;
    CUresult failure = CUDA_SUCCESS;
};

#define TRY(expression)                                                                           \
    if (CUresult failure = (expression)) return failure
#define ENTER(needs)                                                                              \
    sim::Call call(__func__, sim::needs);                                                         \
    TRY(call.failure)

// ---- contexts.cpp

CUresult driver_state();
CUcontext current_context();

// ---- queue.cpp

// A vector clock: for each stream, how many of its operations come first.
struct Clock {
    std::vector<uint32_t> ticks;
    uint32_t at(size_t stream) const { return stream < ticks.size() ? ticks[stream] : 0; }
    void join(const Clock &other);
    bool includes(const Clock &other) const;
};

struct Operation {
    std::string name;
    std::function<void(const Operation &)> run;
    size_t stream = 0;
    Clock clock = {};
};

// Adds an operation to the stream that has this index and this clock.
void defer(Operation operation, size_t stream, Clock &clock);
// Runs what `clock` includes, and nothing else.
void wait_for(const Clock &clock);
bool is_finished(const Clock &clock);
// What every operation that has yet to run comes after.
const Clock &settled();

// ---- streams.cpp

CUresult enqueue(CUstream stream, Operation operation);
CUresult synchronize_stream(CUstream stream);
CUresult synchronize_context();
// Refuses, and spoils the capture, if a capture forbids this thread its potentially unsafe calls.
CUresult check_unsafe_call();

// ---- memory.cpp

enum class Memory { Device, Pinned, Managed };

struct Access {
    uintptr_t begin, end;
    bool is_write;
    std::string operation;
    size_t stream;
    uint32_t tick;
};

struct Allocation {
    Memory kind;
    int ordinal;
    uintptr_t address;
    size_t size;
    std::vector<Access> history = {};
    // From an address to where its bytes really are. The host cannot touch a device's addresses.
    uintptr_t shift() const;
};

// The live allocation that has this address.
Allocation *find(uintptr_t address);
// Addresses come from the arena's first half and are never reused. The bytes of device memory lie
// in the second half.
constexpr uintptr_t HALF = 1ull << 40;
extern const uintptr_t arena;
inline bool is_in_arena(uintptr_t address) { return address - arena < 2 * HALF; }
// Notes an access, and reports it if it conflicts with one that it is not ordered with.
void touch(const Operation &, Allocation &, uintptr_t begin, uintptr_t end, bool is_write);

}  // namespace sim
