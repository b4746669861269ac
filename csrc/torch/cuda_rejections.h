// Records the requests that throw_on_cudamalloc_oom rejects, from torch 2.12.
//
// PyTorch writes no trace entry for them. It copies its rejection observers on the thread that asked, and calls the
// copies on a detached thread. By then the error may have unwound the job's stack and freed its tensors. So the label
// is read when our observer is copied, and the allocator's later events wait until the call has brought the size.
//
// Locking: nothing here needs the GIL, and the detached thread never takes the allocator's lock.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "torch/attribution.h"
#include "torch/process.h"

namespace inductor_mem::cuda::rejections {

inline std::atomic<int> unlogged_count = 0;
inline std::atomic<bool> is_attached = false;  // attaching copies the observer too

struct Unread {
  std::mutex mutex;
  std::vector<Event> events;
};
inline Lasting<Unread> unread;

// The time limit is for a detached thread that never runs, as in a forked child.
[[gnu::cold]] inline void wait_for_detached_threads() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (unlogged_count > 0 && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  if (std::chrono::steady_clock::now() >= deadline) unlogged_count = 0;
}

inline void wait_until_logged() {
  if (unlogged_count.load(std::memory_order_relaxed) > 0) [[unlikely]]
    wait_for_detached_threads();
}

inline std::vector<Event> take_unread() {
  wait_until_logged();
  std::lock_guard lock(unread.value.mutex);
  return std::exchange(unread.value.events, {});
}

// What only the thread that asked can tell. Later events wait for as long as this exists.
struct Request {
  Request(Label label, c10::DeviceIndex device, uint64_t free_bytes)
      : label(label), device(device), free_bytes(free_bytes) {
    ++unlogged_count;
  }
  Request(const Request&) = delete;
  ~Request() {
    for (int count = unlogged_count; count > 0 && !unlogged_count.compare_exchange_weak(count, count - 1);) {
    }
  }

  const Label label;
  const c10::DeviceIndex device;
  const uint64_t free_bytes;
};

class Observer {
 public:
  explicit Observer(Label (*read_label)()) : read_label_(read_label) {}
  Observer(Observer&&) = default;
  Observer(const Observer& other) : read_label_(other.read_label_), request_(other.request_) {
    if (request_ == nullptr && is_attached && ledger().tracking()) read_request();
  }

  void operator()(int64_t device, size_t size, size_t /*reserved*/, size_t /*device_total*/) const {
    Event event{
        .address = kUnknownRoom, .size = size, .device = static_cast<int8_t>(device), .action = Action::kOutOfMemory};
    if (request_ != nullptr) {
      event.label = request_->label;
      if (request_->device == device) event.address = request_->free_bytes;
    }
    if (!ledger().tracking()) return;
    ledger().observe(event);
    std::lock_guard lock(unread.value.mutex);
    unread.value.events.push_back(event);
  }

 private:
  void read_request() noexcept try {
    const c10::DeviceIndex device = c10::cuda::current_device();
    const uint64_t free_bytes = c10::cuda::CUDACachingAllocator::get()->getMemoryInfo(device).first;
    request_ = std::make_shared<const Request>(read_label_(), device, free_bytes);
    attribution::call_python_soon();
  } catch (const std::exception&) {
    // The job must get its own error. The failure is then logged without a label.
  }

  Label (*read_label_)();
  std::shared_ptr<const Request> request_;
};

// A template, so that it compiles to nothing for an allocator that has no such observers.
template <typename Allocator>
void follow(Allocator& allocator, Label (*read_label)()) {
  if constexpr (requires { allocator.attachOomRejectionObserver(Observer(read_label)); }) {
    allocator.attachOomRejectionObserver(Observer(read_label));
    is_attached = true;
  }
}

}  // namespace inductor_mem::cuda::rejections
