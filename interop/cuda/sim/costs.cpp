#include "costs.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "kernels.h"
#include "sim.h"

uint64_t sim::instructions_run[MOST_THREADS];

namespace sim::costs {
namespace {

constexpr unsigned WARP = 32, SECTOR = 32;

// The lanes of a warp make one access when they reach the same line for the same time.
struct Touch {
    unsigned warp;
    int line, visit;
    uint64_t sector;
    bool is_write;

    auto operator<=>(const Touch &) const = default;
};

bool counts_sectors;
auto &touches = *new std::vector<Touch>;
auto &visits = *new std::map<std::tuple<unsigned, int>, int>;

}  // namespace

void start_block() {
    counts_sectors = value("counts_sectors");
    std::ranges::fill(instructions_run, 0);
    touches.clear();
    visits.clear();
}

void note_access(uint64_t address, bool is_write, int line) {
    if (counts_sectors)
        touches.push_back({threadIdx.x / WARP, line, visits[{threadIdx.x, line}]++, address / SECTOR, is_write});
}

void finish_block() {
    int64_t &by_threads = value("instructions"), &by_warps = value("warp_instructions");
    for (const uint64_t *warp = instructions_run; warp < std::end(instructions_run); warp += WARP) {
        by_threads += std::accumulate(warp, warp + WARP, uint64_t(0));
        by_warps += *std::max_element(warp, warp + WARP);
    }
    std::ranges::sort(touches);
    touches.erase(std::unique(touches.begin(), touches.end()), touches.end());
    const int64_t written = std::ranges::count(touches, true, &Touch::is_write);
    value("sectors_written") += written;
    value("sectors_read") += touches.size() - written;
}

}  // namespace sim::costs
