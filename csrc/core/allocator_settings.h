// What can be set. inductor_mem/allocator_settings parses and checks the values.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace inductor_mem {

struct AllocatorSettings {
  size_t max_split_size = SIZE_MAX;
  size_t max_non_split_rounding = size_t{20} << 20;
  // Steps between two powers of two, for sizes below 2 MiB, from 2 MiB, from 4 MiB and so on. 0 or 1 is no rounding.
  std::array<size_t, 16> roundup_divisions{};
  size_t limit = SIZE_MAX;          // on reserved bytes
  size_t collect_above = SIZE_MAX;  // reserved bytes past which idle segments go before another is taken
  size_t spare = size_t{64} << 20;
  bool huge_pages = true;
  size_t offer_above = SIZE_MAX;  // idle bytes past which the system may reclaim pages; never less than the spare
};

}  // namespace inductor_mem
