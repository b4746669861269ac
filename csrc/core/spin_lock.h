// For sections of a few dozen nanoseconds. Unlocking is a plain store, where a mutex needs a second atomic operation.
#pragma once

#include <unistd.h>

#include <atomic>

namespace inductor_mem {

class SpinLock {
 public:
  void lock() {
    for (int tries = 0; held_.exchange(true, std::memory_order_acquire);) {
      // Sleeping, unlike yielding, also lets a holder of lower priority finish.
      while (held_.load(std::memory_order_relaxed)) {
        if (++tries > 2000) usleep(20);
      }
    }
  }

  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

}  // namespace inductor_mem
