// Runs a block's threads in turn, each as far as its next barrier.

#include "grid.h"

#include <setjmp.h>
#include <ucontext.h>

Dimension threadIdx, blockIdx, gridDim;

namespace {

// Fibers are entered once with setcontext. Later switches are jumps, which make no system call.
struct Fiber {
    jmp_buf start, barrier;
    bool is_made, is_waiting;
    alignas(16) char stack[64 << 10];
};

Fiber fibers[sim::MOST_THREADS], *running;
jmp_buf scheduler, abandoned;
void (*body)();
const char *fault_reason;

void fiber_main() {
    _setjmp(running->start);
    body();
    _longjmp(scheduler, 1);
}

// Runs a thread, and says whether it stopped at a barrier.
bool step(unsigned thread, bool resumes) {
    threadIdx.x = thread;
    running = &fibers[thread];
    running->is_waiting = false;
    if (_setjmp(scheduler)) return running->is_waiting;
    if (running->is_made) _longjmp(resumes ? running->barrier : running->start, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = running->stack, .ss_flags = 0, .ss_size = sizeof running->stack};
    makecontext(&context, fiber_main, 0);
    running->is_made = true;
    setcontext(&context);
    __builtin_unreachable();
}

void run_threads(unsigned threads) {
    const char *uneven = "only some threads of a block reach a barrier";
    for (bool resumes = false, is_waiting = true; is_waiting; resumes = true) {
        is_waiting = step(0, resumes);
        for (unsigned thread = 1; thread < threads; thread++)
            if (step(thread, resumes) != is_waiting) sim::fault(uneven);
    }
}

}  // namespace

void sim::barrier() {
    running->is_waiting = true;
    if (!_setjmp(running->barrier)) _longjmp(scheduler, 1);
}

void sim::fault(const char *reason) {
    fault_reason = reason;
    _longjmp(abandoned, 1);
}

const char *sim::run_block(unsigned threads, void (*thread)()) {
    body = thread;
    if (_setjmp(abandoned)) return fault_reason;
    run_threads(threads);
    return nullptr;
}
