// A caching allocator for host memory, in the vocabulary of PyTorch's CUDA one.
//
//   segment         a range taken from the page source
//   block           a piece of a segment, in use or free; a segment's blocks cover it exactly
//   pool            the free blocks of the small segments, or those of the large ones
//   requested size  what the caller asked for; a block may be larger
//   idle segment    one that is a single free block
//
// Policy:
// - Sizes round up to 64 bytes. Up to 1 MiB they come from 2 MiB segments; below 10 MiB from 20 MiB segments; above
//   that a new segment has the request's size, in whole huge pages.
// - The smallest free block that fits wins, the lower address on a tie. What is left over is split off, unless it is
//   too small for its pool ever to hand out.
// - A freed block joins its free neighbours.
// - The cache is bounded: before growing past 1.25 times the most that was ever in use, plus 64 MiB, idle segments
//   go back, the longest idle first. When the page source fails they all go, and it is asked again.
//
// Locking: every method takes the allocator's lock, and tells the ledger while holding it.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "core/address_map.h"
#include "core/ledger.h"
#include "core/page_source.h"

namespace inductor_mem {

class CachingAllocator {
 public:
  static constexpr size_t kMiB = 1 << 20;
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kLargestSmallBlock = kMiB;
  static constexpr size_t kSmallSegment = 2 * kMiB;
  static constexpr size_t kSharedLargeSegment = 20 * kMiB;
  static constexpr size_t kOwnSegmentFrom = 10 * kMiB;
  static constexpr size_t kCacheAllowance = 64 * kMiB;

  struct BlockInfo {
    uint64_t address, size, requested_size;  // a requested size of 0 means free
  };
  struct SegmentInfo {
    uint64_t address, size;
    bool small;
    std::vector<BlockInfo> blocks;
  };

  CachingAllocator(PageSource& pages, Ledger& ledger) : pages_(pages), ledger_(ledger) {}
  CachingAllocator(const CachingAllocator&) = delete;
  CachingAllocator& operator=(const CachingAllocator&) = delete;
  ~CachingAllocator();

  // `size` must not be 0. Returns null when there is no memory.
  void* allocate(size_t size, Label label);
  // Returns false, having done nothing, for a pointer that is not a live block of this allocator.
  bool release(void* pointer);

  // With caching off no idle segment is kept.
  void set_caching(bool on);

  // Whether the address lies anywhere in a segment.
  bool covers(uint64_t address);
  std::vector<SegmentInfo> segments();
  // Tells a ledger that has just started tracking what is already there.
  void report_existing();

  void before_fork() { mutex_.lock(); }
  void after_fork() { mutex_.unlock(); }

 private:
  struct Block {
    uint64_t address;
    size_t size;
    bool small;
    size_t requested_size = 0;
    uint64_t freed_at = 0;
    Block* previous = nullptr;
    Block* next = nullptr;

    bool is_free() const { return requested_size == 0; }
    bool is_whole_segment() const { return previous == nullptr && next == nullptr; }
  };
  struct Segment {
    size_t size;
    Block* first;  // merging keeps the lower block, so this never changes
  };
  struct BySizeThenAddress {
    bool operator()(const Block* a, const Block* b) const {
      return a->size != b->size ? a->size < b->size : a->address < b->address;
    }
  };
  using Pool = std::set<Block*, BySizeThenAddress>;

  Pool& pool_of(bool small) { return small ? small_pool_ : large_pool_; }
  Block* take_best_fit(size_t size, bool small);
  Block* add_segment(size_t block_size, bool small, Label label);
  void split(Block* block, size_t size);
  void absorb_next(Block* block);
  void release_idle_segments(size_t reserved_target);
  void release_segment(Block* block);
  void report(Action action, uint64_t address, size_t size, Label label = {});

  PageSource& pages_;
  Ledger& ledger_;
  std::mutex mutex_;
  Pool small_pool_, large_pool_;
  AddressMap<Block*> in_use_;
  std::map<uint64_t, Segment> segments_;
  size_t reserved_bytes_ = 0;
  size_t allocated_bytes_ = 0;
  size_t peak_allocated_bytes_ = 0;
  uint64_t frees_ = 0;
  bool caching_ = true;
};

}  // namespace inductor_mem
