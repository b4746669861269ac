#include "torch/cuda_tracker.h"

#include <stdexcept>

#ifndef INDUCTOR_MEM_CUDA

void inductor_mem::cuda::follow_allocator() { throw std::runtime_error("the native library was built without CUDA"); }

#else

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "torch/attribution.h"
#include "torch/cublas_workspaces.h"
#include "torch/process.h"
#include "torch/user_metadata.h"

namespace inductor_mem::cuda {
namespace {

using c10::CachingDeviceAllocator::TraceEntry;

std::optional<Action> action_of(TraceEntry::Action action) {
  switch (action) {
    case TraceEntry::ALLOC: return Action::kAlloc;
    case TraceEntry::FREE_COMPLETED: return Action::kFree;
    case TraceEntry::SEGMENT_ALLOC: return Action::kSegmentAlloc;
    case TraceEntry::SEGMENT_FREE: return Action::kSegmentFree;
    case TraceEntry::SEGMENT_MAP: return Action::kSegmentMap;
    case TraceEntry::SEGMENT_UNMAP: return Action::kSegmentUnmap;
    case TraceEntry::OOM: return Action::kOutOfMemory;
    default: return std::nullopt;
  }
}

// A pool's id is a pair of counters, one of them zero. The sign says which.
int16_t pool_number(const c10::MempoolId_t& id) {
  const auto clipped = [](uint64_t count) { return static_cast<int16_t>(std::min<uint64_t>(count, INT16_MAX)); };
  return id.first != 0 ? clipped(id.first) : -clipped(id.second);
}

// Nearly every free completes in the very next event, and is then logged as one. Each device has its own lock.
struct RequestedFree {
  uint64_t address = 0;
  uint64_t size = 0;
};
RequestedFree requested_frees[INT8_MAX + 1];

// Runs under the allocator's lock: no GIL, no CUDA call, no exception.
void on_trace(const TraceEntry& entry) noexcept try {
  if (!ledger().tracking()) return;
  ledger().expect(entry.addr_);
  const RequestedFree waiting = std::exchange(requested_frees[entry.device_], {});
  if (waiting.address != 0 && (entry.action_ != TraceEntry::FREE_COMPLETED || entry.addr_ != waiting.address)) {
    ledger().observe(
        {.address = waiting.address, .size = waiting.size, .device = entry.device_, .action = Action::kFreeRequested});
  }
  if (entry.action_ == TraceEntry::FREE_REQUESTED) {
    requested_frees[entry.device_] = {entry.addr_, entry.size_};
    return;
  }
  const std::optional<Action> action = action_of(entry.action_);
  if (!action) return;

  Origin origin;
  if (*action == Action::kFree) {
    attribution::before_free();
  } else if (*action != Action::kSegmentFree && *action != Action::kSegmentUnmap) {
    origin = attribution::before_allocation();
    if (*action == Action::kAlloc && origin.is_eager && origin.label.site != 0 &&
        cublas::is_workspace(origin.label.site, entry.size_, reinterpret_cast<uint64_t>(entry.stream_))) {
      origin = {{attribution::site_here("workspace", "cuBLAS"), origin.label.context, origin.label.tag}, false};
    }
    // The allocator shows an entry to its trackers before copying it into its history. Its own pushCompileContext and
    // setUserMetadata are per thread, and nothing of ours runs on autograd's threads between two eager nodes.
    auto& stock = const_cast<TraceEntry&>(entry);
    if (origin.label.tag != 0) stock.user_metadata_ = user_metadata()->text;
    if (current_position.running_context != 0)
      label_texts().describe(origin.label, stock.compile_context_, stock.user_metadata_);
  }
  ledger().observe({0, entry.addr_, entry.size_, reinterpret_cast<uint64_t>(entry.stream_), origin.label,
                    pool_number(entry.mempool_), entry.device_, *action},
                   origin, entry.time_.approx_t_);
  if (*action == Action::kAlloc) attribution::after_allocation(entry.addr_, origin);
} catch (const std::bad_alloc&) {
  // The host is out of memory, and the job's own next allocation will say so.
}

void report_existing(c10::cuda::CUDACachingAllocator::CUDAAllocator& allocator) {
  for (const auto& segment : allocator.snapshot({0, 0}, /*include_traces=*/false).segments) {
    Event event{0,
                segment.address,
                segment.total_size,
                reinterpret_cast<uint64_t>(segment.stream),
                {},
                pool_number(segment.owner_private_pool_id),
                segment.device,
                Action::kExistingSegment};
    ledger().observe(event);
    event.action = Action::kExistingBlock;
    for (const auto& block : segment.blocks) {
      event.size = block.requested_size;
      if (block.active) ledger().observe(event);
      event.address += block.size;
    }
  }
}

}  // namespace

void follow_allocator() {
  auto& allocator = *c10::cuda::CUDACachingAllocator::get();
  static bool attached = false;  // a tracker cannot be taken off again
  if (!attached) {
    cublas::find_functions();
    allocator.attachAllocatorTraceTracker(&on_trace);
  }
  attached = true;

  struct CatchUp {
    CatchUp() { ledger().begin_catch_up(); }
    ~CatchUp() { ledger().end_catch_up(); }
  } catch_up;
  report_existing(allocator);
}

}  // namespace inductor_mem::cuda

#endif
