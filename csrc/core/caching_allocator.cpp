#include "core/caching_allocator.h"

#include <algorithm>

namespace inductor_mem {
namespace {

// Far above any address space, and low enough that rounding up cannot overflow.
constexpr size_t kImpossibleSize = size_t{1} << 60;

size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

}  // namespace

CachingAllocator::~CachingAllocator() {
  for (const auto& [address, segment] : segments_) {
    pages_.unmap(reinterpret_cast<void*>(address), segment.size);
    for (Block* block = segment.first; block != nullptr;) {
      Block* next = block->next;
      delete block;
      block = next;
    }
  }
}

void* CachingAllocator::allocate(size_t requested_size, Label label) {
  std::lock_guard lock(mutex_);
  Block* block = nullptr;
  const size_t size = round_up(requested_size, kAlignment);
  if (requested_size < kImpossibleSize) {
    const bool small = size <= kLargestSmallBlock;
    block = take_best_fit(size, small);
    if (block == nullptr) block = add_segment(size, small, label);
  }
  if (block == nullptr) {
    report(Action::kOutOfMemory, 0, requested_size, label);
    return nullptr;
  }
  split(block, size);
  block->requested_size = requested_size;
  in_use_.insert_or_assign(block->address, block);
  allocated_bytes_ += block->size;
  peak_allocated_bytes_ = std::max(peak_allocated_bytes_, allocated_bytes_);
  report(Action::kAlloc, block->address, requested_size, label);
  return reinterpret_cast<void*>(block->address);
}

bool CachingAllocator::release(void* pointer) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  std::lock_guard lock(mutex_);
  Block** found = in_use_.find(address);
  if (found == nullptr) return false;
  Block* block = *found;
  in_use_.erase(address);
  report(Action::kFree, address, block->requested_size);
  allocated_bytes_ -= block->size;
  block->requested_size = 0;

  Pool& pool = pool_of(block->small);
  if (block->next != nullptr && block->next->is_free()) {
    pool.erase(block->next);
    absorb_next(block);
  }
  if (block->previous != nullptr && block->previous->is_free()) {
    block = block->previous;
    pool.erase(block);
    absorb_next(block);
  }
  block->freed_at = ++frees_;
  pool.insert(block);
  if (!caching_ && block->is_whole_segment()) release_segment(block);
  return true;
}

void CachingAllocator::set_caching(bool on) {
  std::lock_guard lock(mutex_);
  caching_ = on;
  if (!on) {
    release_idle_segments(0);
    peak_allocated_bytes_ = allocated_bytes_;
  }
}

bool CachingAllocator::covers(uint64_t address) {
  std::lock_guard lock(mutex_);
  auto segment = segments_.upper_bound(address);
  if (segment == segments_.begin()) return false;
  --segment;
  return address < segment->first + segment->second.size;
}

std::vector<CachingAllocator::SegmentInfo> CachingAllocator::segments() {
  std::lock_guard lock(mutex_);
  std::vector<SegmentInfo> infos;
  for (const auto& [address, segment] : segments_) {
    infos.push_back({address, segment.size, segment.first->small, {}});
    for (const Block* block = segment.first; block != nullptr; block = block->next) {
      infos.back().blocks.push_back({block->address, block->size, block->requested_size});
    }
  }
  return infos;
}

void CachingAllocator::report_existing() {
  std::lock_guard lock(mutex_);
  for (const auto& [address, segment] : segments_) report(Action::kExistingSegment, address, segment.size);
  in_use_.for_each(
      [&](uint64_t address, const Block* block) { report(Action::kExistingBlock, address, block->requested_size); });
}

CachingAllocator::Block* CachingAllocator::take_best_fit(size_t size, bool small) {
  Pool& pool = pool_of(small);
  Block wanted{0, size, small};
  const auto best = pool.lower_bound(&wanted);
  return best == pool.end() ? nullptr : pool.extract(best).value();
}

CachingAllocator::Block* CachingAllocator::add_segment(size_t block_size, bool small, Label label) {
  size_t size = kSmallSegment;
  if (!small) {
    size = block_size < kOwnSegmentFrom ? kSharedLargeSegment : round_up(block_size, AnonymousPages::kHugePageSize);
  }
  const size_t peak = std::max(peak_allocated_bytes_, allocated_bytes_ + block_size);
  release_idle_segments(peak + peak / 4 + kCacheAllowance - size);

  void* pointer = pages_.map(size, !small);
  if (pointer == nullptr) {
    release_idle_segments(0);
    pointer = pages_.map(size, !small);
    if (pointer == nullptr) return nullptr;
  }
  auto* block = new Block{reinterpret_cast<uint64_t>(pointer), size, small};
  segments_[block->address] = {size, block};
  reserved_bytes_ += size;
  report(Action::kSegmentAlloc, block->address, size, label);
  return block;
}

void CachingAllocator::split(Block* block, size_t size) {
  const size_t rest_size = block->size - size;
  if (rest_size <= (block->small ? 0 : kLargestSmallBlock)) return;
  auto* rest = new Block{block->address + size, rest_size, block->small, 0, 0, block, block->next};
  if (block->next != nullptr) block->next->previous = rest;
  block->next = rest;
  block->size = size;
  pool_of(rest->small).insert(rest);
}

// Neither block may be in a pool, whose order depends on their sizes.
void CachingAllocator::absorb_next(Block* block) {
  Block* next = block->next;
  block->size += next->size;
  block->next = next->next;
  if (block->next != nullptr) block->next->previous = block;
  delete next;
}

void CachingAllocator::release_idle_segments(size_t reserved_target) {
  if (reserved_bytes_ <= reserved_target) return;
  std::vector<Block*> idle;
  for (const auto& [address, segment] : segments_) {
    if (segment.first->is_free() && segment.first->is_whole_segment()) idle.push_back(segment.first);
  }
  std::sort(idle.begin(), idle.end(), [](const Block* a, const Block* b) { return a->freed_at < b->freed_at; });
  for (Block* block : idle) {
    if (reserved_bytes_ <= reserved_target) break;
    release_segment(block);
  }
}

void CachingAllocator::release_segment(Block* block) {
  pool_of(block->small).erase(block);
  segments_.erase(block->address);
  reserved_bytes_ -= block->size;
  report(Action::kSegmentFree, block->address, block->size);
  pages_.unmap(reinterpret_cast<void*>(block->address), block->size);
  delete block;
}

void CachingAllocator::report(Action action, uint64_t address, size_t size, Label label) {
  if (ledger_.tracking()) ledger_.observe({.address = address, .size = size, .label = label, .action = action});
}

}  // namespace inductor_mem
