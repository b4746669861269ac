// One row of a recording. inductor_mem/recording/schema.py describes the same layout, and a test holds them equal.
#pragma once

#include <cstdint>

namespace inductor_mem {

// The numbers are part of the recording format. Zero marks a row that was never written.
enum class Action : uint8_t {
  kAlloc = 1,
  kFreeRequested = 2,  // only where the free itself has to wait
  kFree = 3,
  kSegmentAlloc = 4,
  kSegmentFree = 5,
  kSegmentMap = 6,
  kSegmentUnmap = 7,
  kOutOfMemory = 8,
  kExistingBlock = 9,
  kExistingSegment = 10,
  kRelabel = 11,  // the block holds something else from now on
  kRefine = 12,   // a more exact site or tag for what the block has held all along
  kClaim = 13,    // `site` is the owner of what the block has held all along
  kStep = 14,     // an optimizer has finished a step; `address` tells it from others, and `size` counts its steps
  // torch/steps.h explains the rest. They go into recordings only.
  kUserStep = 15,
  kTagEnd = 16,
  kModelCall = 17,
  kFunctionCall = 18,
  kSample = 19,
  kCompiled = 20,
  kCollected = 21,
};

constexpr int8_t kCpuDevice = -1;
// On the CPU, the pool of a block that is in none of our segments.
constexpr int16_t kOutsideCache = 1;

// The address of an out-of-memory event when the free bytes are not known, as on the CPU without a limit.
constexpr uint64_t kUnknownRoom = UINT64_MAX;

// Ids into tables that Python keeps. Zero is "none".
struct Label {
  uint32_t site = 0;
  uint32_t context = 0;
  uint32_t tag = 0;
};

// What is known of a block as it is allocated. Only the label goes into its event.
struct Origin {
  Label label;
  // Whether the label says no more than where the block was made, so that its later use decides its role.
  bool is_eager : 1 = true;
  // The eager call that the block is made in, if any, and the owner that it gets if it outlives that call.
  uint32_t owner_if_kept : 31 = 0;
  uint64_t call = 0;
};

struct Event {
  uint64_t time_ns = 0;
  uint64_t address = 0;
  uint64_t size = 0;
  uint64_t stream = 0;
  Label label;
  int16_t pool = 0;
  int8_t device = kCpuDevice;
  Action action{};
};
static_assert(sizeof(Event) == 48);

}  // namespace inductor_mem
