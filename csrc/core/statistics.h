// The allocator's counters, under the names that torch.cuda.memory_stats gives them. Not thread-safe.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace inductor_mem {

struct Stat {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;

  void change(int64_t amount) {
    current += amount;
    (amount > 0 ? allocated : freed) += amount > 0 ? amount : -amount;
    peak = std::max(peak, current);
  }

  // Takes in what was counted elsewhere, from zero.
  void absorb(const Stat& later) {
    peak = std::max(peak, current + later.peak);
    current += later.current;
    allocated += later.allocated;
    freed += later.freed;
  }
};

struct PoolStats {
  Stat all, small_pool, large_pool;

  void change(bool small, int64_t amount) {
    all.change(amount);
    (small ? small_pool : large_pool).change(amount);
  }

  void absorb_small(const Stat& later) {
    all.absorb(later);
    small_pool.absorb(later);
  }
};

// Nothing waits for a stream here, so torch's "active" counters equal the "allocated" ones.
struct Statistics {
  PoolStats allocation, allocated_bytes, requested_bytes, segment, reserved_bytes, inactive_split, inactive_split_bytes;
  Stat oversize_allocations, oversize_segments;
  int64_t num_alloc_retries = 0, num_ooms = 0;

  // In the order of the fields, on which inductor_mem/allocator/statistics.py relies.
  template <typename Visit>
  void for_each(Visit visit) {
    for (PoolStats* each : {&allocation, &allocated_bytes, &requested_bytes, &segment, &reserved_bytes, &inactive_split,
                            &inactive_split_bytes}) {
      visit(each->all);
      visit(each->small_pool);
      visit(each->large_pool);
    }
    visit(oversize_allocations);
    visit(oversize_segments);
  }

  void reset_peaks() {
    for_each([](Stat& stat) { stat.peak = stat.current; });
  }

  void reset_accumulated() {
    for_each([](Stat& stat) { stat.allocated = stat.freed = 0; });
    num_alloc_retries = num_ooms = 0;
  }
};

}  // namespace inductor_mem
