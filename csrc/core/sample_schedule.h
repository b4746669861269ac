// Counts the marks of each series, and says at which of them memory is sampled.
//
// Policy:
// - A series asks for a sample at each of its first 31 marks, and then 4 times in each doubling of its count. So
//   however long a loop is, each quarter of its later half has a sample.
// - It asks 16 times in each doubling where that leaves a pause between them, so that short steps are not slowed.
// - Any mark asks for one if the latest is a quarter of a second old.
// - Samples may take an allowance of CPU time in all, plus 1% of the time that passes. Beyond that only 4 in each
//   doubling are due, so that the dense early ones cannot leave the rest of a loop with none. Those may go on to three
//   seconds.
//
// Locking: only one thread at a time may call count() and request_if_due(). Any thread may call the other methods.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>

#include "core/shared_cache.h"

namespace inductor_mem {

class SampleSchedule {
 public:
  void start_afresh(uint64_t allowance_ns = kAllowanceNs, uint64_t shortest_pause_ns = kShortestPauseNs) {
    allowance_ns_ = allowance_ns;
    shortest_pause_ns_ = shortest_pause_ns;
    counts_.clear();
    paid_until_ns_ = 0;
  }

  // Returns the number of this mark in its series, from 1.
  uint64_t count(uint64_t series) {
    const uint64_t number = counts_.find(series).value_or(0) + 1;
    counts_.put(series, number);
    return number;
  }

  bool request_if_due(uint64_t number, uint64_t now_ns) {
    const bool is_needed = is_among(kFewestInDoubling, number);
    const uint64_t pause_ns = is_among(kSamplesInDoubling, number) ? shortest_pause_ns_ : kLongestPauseNs;
    if (!is_needed && number >= 2 * kSamplesInDoubling && now_ns < requested_at_ns_ + pause_ns) return false;
    const uint64_t allowance_ns = is_needed ? kReserveNs : allowance_ns_;
    if (paid_until_ns_ > now_ns + allowance_ns * kTimeForEachSampled) return false;
    requested_at_ns_ = now_ns;
    return is_requested_ = true;
  }

  bool has_request() const { return is_requested_; }
  bool take_request() { return is_requested_.exchange(false); }

  void charge(uint64_t spent_ns, uint64_t now_ns) {
    paid_until_ns_ = std::max<uint64_t>(paid_until_ns_, now_ns) + spent_ns * kTimeForEachSampled;
  }

 private:
  static bool is_among(uint64_t samples_in_doubling, uint64_t number) {
    return number % std::max<uint64_t>(std::bit_floor(number) / samples_in_doubling, 1) == 0;
  }

  static constexpr uint64_t kSamplesInDoubling = 16;
  static constexpr uint64_t kFewestInDoubling = 4;
  static constexpr uint64_t kShortestPauseNs = 50'000'000;
  static constexpr uint64_t kLongestPauseNs = 250'000'000;
  static constexpr uint64_t kAllowanceNs = 250'000'000;
  static constexpr uint64_t kReserveNs = 3'000'000'000;
  static constexpr uint64_t kTimeForEachSampled = 100;

  uint64_t allowance_ns_ = kAllowanceNs, shortest_pause_ns_ = kShortestPauseNs;
  SharedCache<10> counts_;
  std::atomic<uint64_t> requested_at_ns_ = 0;
  std::atomic<uint64_t> paid_until_ns_ = 0;  // when the samples so far will have been 1% of the time
  std::atomic<bool> is_requested_ = false;
};

}  // namespace inductor_mem
