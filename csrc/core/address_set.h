// A set of the addresses of objects, as one bit for every eight bytes. Objects that were made together lie together, so
// with millions of them this is smaller than a hash set, and misses the processor's cache far less. Not thread-safe.
#pragma once

#include <bitset>
#include <cstdint>
#include <deque>

#include "core/address_map.h"

namespace inductor_mem {

class AddressSet {
 public:
  // Returns whether the address is new.
  bool insert(const void* object) {
    auto bit = bit_of(object);
    if (bit) return false;
    bit = true;
    return true;
  }

  bool contains(const void* object) { return bit_of(object); }

 private:
  static constexpr uintptr_t kRegionBytes = 1 << 16, kAlignment = 8;
  using Region = std::bitset<kRegionBytes / kAlignment>;

  Region::reference bit_of(const void* object) {
    const auto address = reinterpret_cast<uintptr_t>(object);
    const uintptr_t key = address / kRegionBytes + 1;
    if (key != latest_key_) {
      Region** known = regions_by_key_.find(key);
      latest_ = known != nullptr ? *known : &regions_.emplace_back();
      if (known == nullptr) regions_by_key_.insert_or_assign(key, latest_);
      latest_key_ = key;
    }
    return (*latest_)[address % kRegionBytes / kAlignment];
  }

  std::deque<Region> regions_;
  AddressMap<Region*> regions_by_key_;
  uintptr_t latest_key_ = 0;
  Region* latest_ = nullptr;
};

}  // namespace inductor_mem
