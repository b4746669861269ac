// Decides which of a recording's chunks go once it has outgrown its cap.
//
// Chunks come in parts. Each part but the first starts with a state file, so it can be read without those before it.
// The oldest part goes first, except for those that hold a device's highest marks. A peak also keeps the part after
// it, where its blocks may still be claimed.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "core/event.h"

namespace inductor_mem {

class Retention {
 public:
  struct Part {
    unsigned number = 0;
    unsigned first_chunk = 0;
    unsigned chunks = 0;
    uint64_t state_bytes = 0;
  };

  Retention(uint64_t most_bytes, uint64_t chunk_bytes) : most_bytes_(most_bytes), chunk_bytes_(chunk_bytes) {}

  void count(const Event& event) {
    Device& device = devices_[static_cast<uint8_t>(event.device)];
    const auto size = static_cast<int64_t>(event.size);
    const bool is_own_segment = event.device == kCpuDevice && event.pool == kOutsideCache;
    switch (event.action) {
      case Action::kAlloc:
      case Action::kExistingBlock: {
        const uint32_t context = event.label.context;
        const bool compiling = event.action == Action::kAlloc && context != 0 && context % 2 == 0;
        raise(device.marks[compiling ? kCompiling : kRunning], device.live += size);
        if (is_own_segment) raise(device.marks[kReserved], device.reserved += size);
        break;
      }
      case Action::kFree:
        device.live -= size;
        if (is_own_segment) device.reserved -= size;
        break;
      case Action::kExistingSegment:
      case Action::kSegmentAlloc:
      case Action::kSegmentMap: raise(device.marks[kReserved], device.reserved += size); break;
      case Action::kSegmentFree:
      case Action::kSegmentUnmap: device.reserved -= size; break;
      default: break;
    }
  }

  // A state file should be a small share of its part.
  bool wants_new_part() const {
    return parts_.back().chunks != 0 && parts_.back().chunks * chunk_bytes_ >= 4 * parts_.back().state_bytes;
  }

  void start_part(uint64_t state_bytes) {
    const Part last = parts_.back();
    parts_.push_back({++current_, last.first_chunk + last.chunks, 0, state_bytes});
    bytes_ += state_bytes;
  }

  void add_chunk() {
    ++parts_.back().chunks;
    bytes_ += chunk_bytes_;
  }

  // What must go to make room for the next chunk. The last two parts stay, so that there is always some history.
  std::vector<Part> take_surplus() {
    std::vector<Part> surplus;
    for (size_t index = 0; bytes_ + chunk_bytes_ > most_bytes_ && index + 2 < parts_.size();) {
      if (is_pinned(parts_[index].number)) {
        ++index;
        continue;
      }
      surplus.push_back(parts_[index]);
      bytes_ -= surplus.back().state_bytes + surplus.back().chunks * chunk_bytes_;
      parts_.erase(parts_.begin() + index);
    }
    return surplus;
  }

 private:
  enum Kind { kRunning, kCompiling, kReserved, kKinds };
  struct Mark {
    int64_t bytes = 0;
    unsigned part = 0;
  };
  struct Device {
    int64_t live = 0, reserved = 0;
    Mark marks[kKinds];
  };

  void raise(Mark& mark, int64_t bytes) {
    if (bytes > mark.bytes) mark = {bytes, current_};
  }

  bool is_pinned(unsigned part) const {
    return std::any_of(devices_.begin(), devices_.end(), [&](const Device& device) {
      const auto holds = [&](Kind kind, unsigned parts) {
        return device.marks[kind].bytes != 0 && part - device.marks[kind].part < parts;
      };
      return holds(kRunning, 2) || holds(kCompiling, 2) || holds(kReserved, 1);
    });
  }

  const uint64_t most_bytes_, chunk_bytes_;
  uint64_t bytes_ = 0;
  unsigned current_ = 0;
  std::vector<Part> parts_{Part{}};
  std::array<Device, 256> devices_{};
};

}  // namespace inductor_mem
