// Built and timed by small_tensors.py. From C++, because the GIL would let Python's threads take turns.
#include <ATen/EmptyTensor.h>

#include <barrier>
#include <chrono>
#include <thread>
#include <vector>

// Each thread keeps replacing one of 16 tensors of 64 bytes to 16 KiB. Returns the slowest one's seconds for each.
extern "C" double seconds_per_tensor(int thread_count, int tensors) {
  std::barrier start(thread_count);
  std::vector<double> seconds(thread_count);
  std::vector<std::thread> threads;
  for (double& taken : seconds) {
    threads.emplace_back([&] {
      at::TensorBase held[16];
      start.arrive_and_wait();
      const auto started = std::chrono::steady_clock::now();
      for (int i = 0; i < tensors; ++i) held[i * 7 % 16] = at::detail::empty_cpu({int64_t{16} << i % 9}, at::kFloat);
      taken = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return *std::max_element(seconds.begin(), seconds.end()) / tensors;
}
