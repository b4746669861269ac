// A fixed-size cache from non-zero 64-bit keys to 64-bit values, which all threads read without a lock.
//
// Each key has one slot, and a later key takes it over. A slot holds its value, and the value XORed with its key. A
// reader that sees half of a concurrent write therefore finds another key, and takes it for a miss.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace inductor_mem {

// Spreads the bits of `value` and folds them into `hash`. The result serves as a key.
constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value ^ (value >> 29)) * 0x9E3779B97F4A7C15ULL;
  return (hash ^ (hash >> 32)) * 0xD6E8FEB86659FD93ULL + 1;
}

// With `kInOrder`, consecutive keys have consecutive slots, so the cache holds exactly the latest keys of a counter.
template <int kSlotBits, bool kInOrder = false>
class SharedCache {
 public:
  std::optional<uint64_t> find(uint64_t key) const {
    const Slot& slot = slots_[index(key)];
    const uint64_t value = slot.value.load(std::memory_order_relaxed);
    return (slot.check.load(std::memory_order_relaxed) ^ value) == key ? std::optional(value) : std::nullopt;
  }

  void put(uint64_t key, uint64_t value) {
    Slot& slot = slots_[index(key)];
    slot.value.store(value, std::memory_order_relaxed);
    slot.check.store(key ^ value, std::memory_order_relaxed);
  }

  void erase(uint64_t key) {
    if (find(key)) slots_[index(key)].empty();
  }

  void clear() {
    for (Slot& slot : slots_) slot.empty();
  }

 private:
  struct Slot {
    std::atomic<uint64_t> check, value;

    void empty() {
      value.store(0, std::memory_order_relaxed);
      check.store(0, std::memory_order_relaxed);
    }
  };

  static size_t index(uint64_t key) {
    return kInOrder ? key % (size_t{1} << kSlotBits) : (key * 0x9E3779B97F4A7C15ULL) >> (64 - kSlotBits);
  }

  Slot slots_[size_t{1} << kSlotBits] = {};
};

}  // namespace inductor_mem
