// What lets a thread allocate and free tiny blocks without the allocator's lock.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "core/spin_lock.h"
#include "core/statistics.h"

namespace inductor_mem {

// The requested size of each tiny block, by its address. Looking up takes no lock; adding and removing segments is for
// the holder of the allocator's.
class TinySizes {
 public:
  static constexpr size_t kLargest = 32 << 10;
  static constexpr size_t kSegmentBits = 21, kSlotBits = 6;
  using Slot = std::atomic<uint16_t>;  // 0 where no tiny block starts

  ~TinySizes() {
    for (auto& leaf : root_) delete leaf.load();
  }

  // Null for an address in no small segment.
  Slot* find(uint64_t address) const {
    const Leaf* leaf = address >> kAddressBits ? nullptr : root_[root_index(address)].load(std::memory_order_acquire);
    Slot* slots = leaf ? leaf->segments[leaf_index(address)].load(std::memory_order_acquire) : nullptr;
    return slots ? slots + (address >> kSlotBits) % kSlots : nullptr;
  }

  // Without memory for its table, a segment's blocks just go uncached.
  void add_segment(uint64_t address) {
    if (address >> kAddressBits) return;
    auto& leaf = root_[root_index(address)];
    if (leaf.load() == nullptr) leaf = new (std::nothrow) Leaf();
    if (leaf.load() != nullptr) leaf.load()->segments[leaf_index(address)] = new (std::nothrow) Slot[kSlots]();
  }

  void remove_segment(uint64_t address) {
    if (find(address)) delete[] root_[root_index(address)].load()->segments[leaf_index(address)].exchange(nullptr);
  }

 private:
  static constexpr size_t kAddressBits = 48, kLeafBits = 13, kSlots = size_t{1} << (kSegmentBits - kSlotBits);
  struct Leaf {
    std::atomic<Slot*> segments[size_t{1} << kLeafBits];
  };

  static size_t root_index(uint64_t address) { return address >> (kSegmentBits + kLeafBits); }
  static size_t leaf_index(uint64_t address) { return (address >> kSegmentBits) % (size_t{1} << kLeafBits); }

  std::atomic<Leaf*> root_[size_t{1} << (kAddressBits - kSegmentBits - kLeafBits)] = {};
};

// Freed tiny blocks by size, linked through their first bytes, and what has been counted since the allocator last
// looked. Locking: `lock` guards it all. It is taken alone, or after the allocator's.
struct alignas(64) ThreadCache {
  static constexpr size_t kCapacity = 1 << 20;

  void* take(size_t size, size_t requested_size) {
    void*& head = heads[size >> TinySizes::kSlotBits];
    if (head == nullptr) return nullptr;
    bytes -= size;
    count(1, size, requested_size);
    return std::exchange(head, *static_cast<void**>(head));
  }

  bool keep(void* block, size_t size, size_t requested_size) {
    if (bytes + size > kCapacity) return false;
    *static_cast<void**>(block) = std::exchange(heads[size >> TinySizes::kSlotBits], block);
    bytes += size;
    count(-1, size, requested_size);
    return true;
  }

  template <typename Release>
  void drain(Release release) {
    for (size_t index = 0; bytes != 0; ++index) {
      while (heads[index] != nullptr) {
        bytes -= index << TinySizes::kSlotBits;
        release(std::exchange(heads[index], *static_cast<void**>(heads[index])));
      }
    }
  }

  void count(int64_t sign, int64_t size, int64_t requested_size) {
    allocation.change(sign);
    allocated_bytes.change(sign * size);
    requested_bytes.change(sign * requested_size);
  }

  SpinLock lock;
  size_t bytes = 0;
  Stat allocation, allocated_bytes, requested_bytes;
  void* heads[(TinySizes::kLargest >> TinySizes::kSlotBits) + 1] = {};
};

}  // namespace inductor_mem
