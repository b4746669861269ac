// Where a caching allocator gets its segments.
#pragma once

#include <cstddef>

namespace inductor_mem {

class PageSource {
 public:
  static constexpr size_t kHugePageSize = 2 << 20;

  virtual ~PageSource() = default;
  // Returns a range that starts at a multiple of 2 MiB, as huge pages and TinySizes need; null when there is no memory.
  virtual void* map(size_t size, bool huge_pages) = 0;
  virtual void unmap(void* address, size_t size) = 0;
  // Unmaps whole huge pages of a range. What is left before and after them are then two ranges of their own.
  virtual void unmap_part(void* address, size_t size, bool is_at_start, bool is_at_end) = 0;
  // Frees these pages at once. They stay usable, but their contents are lost.
  virtual void discard(void* address, size_t size) = 0;
  // Lets the system reclaim these pages if it runs short. They stay usable, but their contents may be lost.
  virtual void offer(void* address, size_t size) = 0;
  // Whether a limit counts what is mapped, so that even reclaimable pages could make the job's own requests fail.
  virtual bool limits_mappings() = 0;
};

class AnonymousPages : public PageSource {
 public:
  AnonymousPages();

  void* map(size_t size, bool huge_pages) override;
  void unmap(void* address, size_t size) override;
  void unmap_part(void* address, size_t size, bool is_at_start, bool is_at_end) override;
  void discard(void* address, size_t size) override;
  void offer(void* address, size_t size) override;
  bool limits_mappings() override;

 private:
  const bool overcommit_is_off_;
};

}  // namespace inductor_mem
