// Ends a long loop once the thread has used a given amount of processor time. Not thread-safe.
#pragma once

#include <cstdint>
#include <ctime>

namespace inductor_mem {

class TimeLimit {
 public:
  struct Reached {};

  explicit TimeLimit(uint64_t allowed_ns) : started_ns_(now_ns()), allowed_ns_(allowed_ns) {}

  // Call this in each round. It throws Reached, and reads the clock only now and then, which takes a system call.
  void check() {
    if (++rounds_ % kRoundsBetweenReadings == 0 && spent_ns() > allowed_ns_) throw Reached{};
  }

  uint64_t spent_ns() const { return now_ns() - started_ns_; }

 private:
  static constexpr uint64_t kRoundsBetweenReadings = 2048;

  static uint64_t now_ns() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * uint64_t{1'000'000'000} + time.tv_nsec;
  }

  const uint64_t started_ns_, allowed_ns_;
  uint64_t rounds_ = 0;
};

}  // namespace inductor_mem
