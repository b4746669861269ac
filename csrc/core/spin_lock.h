// For sections of a few dozen nanoseconds. Unlocking is a plain store, where a mutex needs a second atomic operation.
#pragma once

#include <unistd.h>

#include <atomic>

namespace inductor_mem {

class SpinLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      wait_for_turn();
  }

  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  // Each look takes the cache line from the holder, and each change of holder moves all that the lock guards to another
  // core. So waiters look ever more rarely, then sleep, which also lets a holder of lower priority finish.
  [[gnu::noinline]] void wait_for_turn() {
    int pauses = 32;
    do {
      if (pauses > 256) {
        usleep(50);
      } else {
        for (int i = 0; i < pauses; ++i) pause_briefly();
        pauses *= 2;
      }
    } while (held_.load(std::memory_order_relaxed) || held_.exchange(true, std::memory_order_acquire));
  }

  static void pause_briefly() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  std::atomic<bool> held_ = false;
};

}  // namespace inductor_mem
