// What kernels would cost a GPU, in these counters:
//
//   instructions       PTX instructions, summed over the threads
//   warp_instructions  the same for the busiest thread of each warp, whose idle lanes wait for it
//   sectors_read       the 32-byte sectors that each access of a warp touches, summed over the
//   sectors_written    accesses, and counted only under the setting "counts_sectors"

#pragma once

#include <cstdint>

namespace sim::costs {

void start_block();
void note_access(uint64_t address, bool is_write, int line);
void finish_block();

}  // namespace sim::costs
