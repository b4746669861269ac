// CLOCK_MONOTONIC for events. Reading it for each one would be a fifth of an event's cost, so where the caller has
// already read a cycle counter, times between two readings of the clock are worked out from that. Not thread-safe.
#pragma once

#include <time.h>

#include <algorithm>
#include <cstdint>

namespace inductor_mem {

class EventClock {
 public:
  uint64_t read() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return advance_to(uint64_t{1'000'000'000} * now.tv_sec + now.tv_nsec);
  }

  // `ticks` is a reading, made just now, of a counter with any steady rate.
  uint64_t at(uint64_t ticks) {
    const uint64_t elapsed = ticks - synced_ticks_;  // huge, if the counter went backwards
    // The count of calls ends a rate that a jump of the counter has made far too low.
    if (elapsed < ticks_between_syncs_ && ++calls_ % kCallsBetweenSyncs != 0) {
      return advance_to(synced_ns_ + static_cast<uint64_t>(elapsed * ns_per_tick_));
    }

    const uint64_t now = read();
    if (synced_ns_ != 0 && now - synced_ns_ < kSyncIntervalNs / 2) return now;  // too soon to tell the rate
    const bool has_rate = synced_ns_ != 0 && ticks > synced_ticks_;
    ns_per_tick_ = has_rate ? static_cast<double>(now - synced_ns_) / elapsed : 0;
    ticks_between_syncs_ = has_rate ? static_cast<uint64_t>(kSyncIntervalNs / ns_per_tick_) : 0;
    synced_ticks_ = ticks;
    synced_ns_ = now;
    return now;
  }

  // No time is earlier than one given out before.
  uint64_t latest() const { return latest_ns_; }

 private:
  static constexpr uint64_t kSyncIntervalNs = 1'000'000;
  static constexpr uint64_t kCallsBetweenSyncs = 64;

  uint64_t advance_to(uint64_t ns) { return latest_ns_ = std::max(latest_ns_, ns); }

  uint64_t calls_ = 0;
  uint64_t latest_ns_ = 0;
  uint64_t synced_ns_ = 0;
  uint64_t synced_ticks_ = 0;
  uint64_t ticks_between_syncs_ = 0;
  double ns_per_tick_ = 0;
};

}  // namespace inductor_mem
