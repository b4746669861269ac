// Where a caching allocator gets its segments.
#pragma once

#include <cstddef>

namespace inductor_mem {

class PageSource {
 public:
  virtual ~PageSource() = default;
  // Returns a range that starts at a multiple of 2 MiB, as huge pages and TinySizes need; null when there is no memory.
  virtual void* map(size_t size, bool huge_pages) = 0;
  virtual void unmap(void* address, size_t size) = 0;
};

class AnonymousPages final : public PageSource {
 public:
  static constexpr size_t kHugePageSize = 2 << 20;

  void* map(size_t size, bool huge_pages) override;
  void unmap(void* address, size_t size) override;
};

}  // namespace inductor_mem
