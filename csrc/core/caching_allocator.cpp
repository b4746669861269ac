#include "core/caching_allocator.h"

#include <algorithm>
#include <bit>

namespace inductor_mem {
namespace {

static_assert(CachingAllocator::kSmallSegment == size_t{1} << TinySizes::kSegmentBits);
static_assert(CachingAllocator::kSmallSegment == PageSource::kHugePageSize);
static_assert(CachingAllocator::kAlignment == size_t{1} << TinySizes::kSlotBits);

// Far above any address space, and low enough that rounding up cannot overflow.
constexpr size_t kImpossibleSize = size_t{1} << 60;
constexpr auto kRelaxed = std::memory_order_relaxed;

size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

size_t minus_or_zero(size_t from, size_t amount) { return from - std::min(from, amount); }

}  // namespace

CachingAllocator::~CachingAllocator() {
  for (ThreadCache* cache : threads_) delete cache;
  for (const auto& [address, segment] : segments_) {
    tiny_sizes_.remove_segment(address);
    pages_.unmap(reinterpret_cast<void*>(address), segment.size);
    for (Block* block = segment.first; block != nullptr;) delete std::exchange(block, block->next);
  }
}

// Asked again with the cache's lock held, so that nothing enters a cache after it was emptied for a change of either
// flag.
bool CachingAllocator::may_use_thread_caches() const {
  return threads_may_cache_.load(kRelaxed) && !ledger_.tracking();
}

void* CachingAllocator::allocate(size_t requested_size, const Origin& origin, ThreadCache* cache) {
  if (!may_use_thread_caches()) cache = nullptr;
  if (cache != nullptr && requested_size <= TinySizes::kLargest) {
    std::lock_guard lock(cache->lock);
    if (void* block =
            may_use_thread_caches() ? cache->take(round_up(requested_size, kAlignment), requested_size) : nullptr) {
      tiny_sizes_.find(reinterpret_cast<uint64_t>(block))->store(requested_size, kRelaxed);
      return block;
    }
  }
  return allocate_under_lock(requested_size, origin, cache);
}

void* CachingAllocator::allocate_under_lock(size_t requested_size, const Origin& origin, ThreadCache* cache) {
  std::lock_guard lock(mutex_);
  if (cache != nullptr) collect_from(*cache, /*blocks_too=*/false);
  const size_t size = rounded(std::min(requested_size, kImpossibleSize));
  Block* block = find_room(size, size <= kLargestSmallBlock, origin);
  if (block == nullptr) {
    ++statistics_.num_ooms;
    // As on CUDA, the address is the room that was left. Only a limit says how much that is.
    const size_t room = settings_.limit == SIZE_MAX ? kUnknownRoom : minus_or_zero(settings_.limit, reserved_bytes());
    report(Action::kOutOfMemory, room, requested_size, origin);
    return nullptr;
  }
  split(block, size);
  block->requested_size = requested_size;
  block->oversize = block->size >= settings_.max_split_size;
  in_use_.insert_or_assign(block->address, block);
  if (requested_size <= TinySizes::kLargest && block->size == round_up(requested_size, kAlignment)) {
    if (TinySizes::Slot* slot = tiny_sizes_.find(block->address)) slot->store(requested_size, kRelaxed);
  }
  count_use(*block, 1, requested_size);
  report(Action::kAlloc, block->address, requested_size, origin);
  return reinterpret_cast<void*>(block->address);
}

bool CachingAllocator::release(void* pointer, ThreadCache* cache) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  if (!may_use_thread_caches()) cache = nullptr;
  const TinySizes::Slot* slot = cache == nullptr ? nullptr : tiny_sizes_.find(address);
  const size_t tiny_size = slot == nullptr ? 0 : slot->load(kRelaxed);
  if (tiny_size != 0) {
    std::lock_guard lock(cache->lock);
    if (may_use_thread_caches() && cache->keep(pointer, round_up(tiny_size, kAlignment), tiny_size)) return true;
  }

  std::lock_guard lock(mutex_);
  if (cache != nullptr) collect_from(*cache, /*blocks_too=*/tiny_size != 0);  // which then found it full
  Block** found = in_use_.find(address);
  if (found == nullptr) return false;
  const size_t requested_size = requested_size_of(**found);
  count_use(**found, -1, requested_size);
  report(Action::kFree, address, requested_size);
  return_to_pool(*found);
  return true;
}

ThreadCache* CachingAllocator::add_thread() {
  std::lock_guard lock(mutex_);
  return *threads_.insert(new ThreadCache).first;
}

void CachingAllocator::remove_thread(ThreadCache* cache) {
  std::lock_guard lock(mutex_);
  collect_from(*cache, /*blocks_too=*/true);
  threads_.erase(cache);
  delete cache;
}

void CachingAllocator::collect_from(ThreadCache& cache, bool blocks_too) {
  std::lock_guard lock(cache.lock);
  if (cache.allocation.allocated != 0 || cache.allocation.freed != 0) {
    statistics_.allocation.absorb_small(std::exchange(cache.allocation, {}));
    statistics_.allocated_bytes.absorb_small(std::exchange(cache.allocated_bytes, {}));
    statistics_.requested_bytes.absorb_small(std::exchange(cache.requested_bytes, {}));
  }
  if (blocks_too) cache.drain([&](void* block) { return_to_pool(*in_use_.find(reinterpret_cast<uint64_t>(block))); });
}

void CachingAllocator::collect_from_all_threads() {
  for (ThreadCache* cache : threads_) collect_from(*cache, /*blocks_too=*/true);
}

void CachingAllocator::configure(const AllocatorSettings& settings) {
  std::lock_guard lock(mutex_);
  settings_ = settings;
  threads_may_cache_ = caching_ && settings_.roundup_divisions[0] <= 1;
  collect_from_all_threads();
  shrink_to(settings_.limit);
}

void CachingAllocator::set_caching(bool on) {
  std::lock_guard lock(mutex_);
  caching_ = on;
  threads_may_cache_ = caching_ && settings_.roundup_divisions[0] <= 1;
  if (!on) {
    collect_from_all_threads();
    shrink_to(0);
    most_in_use_ = statistics_.allocated_bytes.all.current;
    freed_sizes_ = 0;
  }
}

void CachingAllocator::empty_cache() {
  std::lock_guard lock(mutex_);
  collect_from_all_threads();
  // A segment that is partly in use stays whole if it can, because the pieces of one that was cut never join again.
  const bool must_unmap = pages_.limits_mappings();
  for (Block* block : idle_pages_.oldest_first()) {
    must_unmap || block->is_whole_segment() ? release_pages(block) : idle_pages_.discard(block, pages_);
  }
  most_in_use_ = statistics_.allocated_bytes.all.current;
  freed_sizes_ = 0;
}

Statistics CachingAllocator::statistics() {
  std::lock_guard lock(mutex_);
  collect_from_all_threads();
  return statistics_;
}

void CachingAllocator::reset_statistics(bool peaks, bool accumulated) {
  std::lock_guard lock(mutex_);
  collect_from_all_threads();
  if (peaks) statistics_.reset_peaks();
  if (accumulated) statistics_.reset_accumulated();
}

CachingAllocator::Usage CachingAllocator::usage() {
  std::lock_guard lock(mutex_);
  collect_from_all_threads();
  return {static_cast<size_t>(statistics_.allocated_bytes.all.current), reserved_bytes(), settings_.limit};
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
  collect_from_all_threads();
  std::vector<SegmentInfo> infos;
  for (const auto& [address, segment] : segments_) {
    infos.push_back({address, segment.size, segment.first->small, {}});
    for (const Block* block = segment.first; block != nullptr; block = block->next) {
      infos.back().blocks.push_back({block->address, block->size, requested_size_of(*block)});
    }
  }
  return infos;
}

void CachingAllocator::report_existing() {
  std::lock_guard lock(mutex_);
  collect_from_all_threads();
  for (const auto& [address, segment] : segments_) report(Action::kExistingSegment, address, segment.size);
  in_use_.for_each([&](uint64_t address, const Block* block) {
    report(Action::kExistingBlock, address, requested_size_of(*block));
  });
}

void CachingAllocator::before_fork() {
  mutex_.lock();
  for (ThreadCache* cache : threads_) cache->lock.lock();
}

void CachingAllocator::after_fork() {
  for (ThreadCache* cache : threads_) cache->lock.unlock();
  mutex_.unlock();
}

size_t CachingAllocator::rounded(size_t size) const {
  const size_t interval =
      std::min<size_t>(minus_or_zero(std::bit_width(size), 21), settings_.roundup_divisions.size() - 1);
  const size_t divisions = settings_.roundup_divisions[interval];
  return round_up(size, divisions > 1 ? std::max(std::bit_floor(size) / divisions, kAlignment) : kAlignment);
}

// A thread cache may have handed the block out again, for another size.
size_t CachingAllocator::requested_size_of(const Block& block) const {
  const TinySizes::Slot* slot = block.small ? tiny_sizes_.find(block.address) : nullptr;
  const size_t tiny_size = slot == nullptr ? 0 : slot->load(kRelaxed);
  return tiny_size != 0 ? tiny_size : block.requested_size;
}

void CachingAllocator::add_to_pool(Block* block) {
  pool_of(block->small).insert(block);
  idle_pages_.add(block);
}

void CachingAllocator::remove_from_pool(Block* block) {
  pool_of(block->small).erase(block);
  idle_pages_.remove(block);
}

CachingAllocator::Block* CachingAllocator::take_best_fit(size_t size, bool small) {
  Pool& pool = pool_of(small);
  Block wanted{0, size, small};
  const auto best = pool.lower_bound(&wanted);
  if (best == pool.end()) return nullptr;
  const size_t found = (*best)->size, oversize = settings_.max_split_size;
  if (size < oversize ? found >= oversize : found - size >= settings_.max_non_split_rounding) return nullptr;
  idle_pages_.remove(*best);
  return pool.extract(best).value();
}

CachingAllocator::Block* CachingAllocator::find_room(size_t size, bool small, const Origin& origin) {
  if (Block* block = take_best_fit(size, small)) return block;

  const size_t least = round_up(size, kSmallSegment);
  const size_t usual = !small && size < kOwnSegmentFrom ? kSharedLargeSegment : least;
  const size_t peak = std::max<size_t>(most_in_use_, statistics_.allocated_bytes.all.current + size);
  const size_t bound = std::min(peak + peak / 4 + settings_.spare, settings_.collect_above);
  shrink_to(minus_or_zero(bound, usual));
  if (Block* block = add_segment(usual, small, origin)) return block;

  ++statistics_.num_alloc_retries;
  collect_from_all_threads();
  if (Block* block = take_best_fit(size, small)) return block;
  shrink_to(0);
  return add_segment(least, small, origin);
}

CachingAllocator::Block* CachingAllocator::add_segment(size_t size, bool small, const Origin& origin) {
  if (size >= kImpossibleSize || size > minus_or_zero(settings_.limit, reserved_bytes())) return nullptr;
  void* pointer = pages_.map(size, !small && settings_.huge_pages);
  if (pointer == nullptr) return nullptr;
  auto* block = new Block{reinterpret_cast<uint64_t>(pointer), size, small};
  const bool oversize = size >= settings_.max_split_size;
  segments_[block->address] = {size, block, oversize};
  if (small) tiny_sizes_.add_segment(block->address);
  statistics_.segment.change(small, 1);
  statistics_.reserved_bytes.change(small, size);
  statistics_.oversize_segments.change(oversize);
  report(Action::kSegmentAlloc, block->address, size, origin);
  return block;
}

// The block has left its pool.
void CachingAllocator::split(Block* block, size_t size) {
  const bool was_split = !block->is_whole_segment();
  const int64_t whole_size = block->size, rest_size = block->size - size;
  const bool splits =
      block->small ? rest_size > 0 : size_t(rest_size) > kLargestSmallBlock && size < settings_.max_split_size;
  if (splits) {
    auto* rest = new Block{.address = block->address + size,
                           .size = block->size - size,
                           .small = block->small,
                           .previous = block,
                           .next = block->next};
    if (block->next != nullptr) block->next->previous = rest;
    block->next = rest;
    block->size = size;
    rest->written = block->written.within(rest->range());
    add_to_pool(rest);
  }
  statistics_.inactive_split.change(block->small, splits - was_split);
  statistics_.inactive_split_bytes.change(block->small, splits * rest_size - was_split * whole_size);
}

void CachingAllocator::count_use(const Block& block, int64_t sign, size_t requested_size) {
  statistics_.allocation.change(block.small, sign);
  statistics_.allocated_bytes.change(block.small, sign * static_cast<int64_t>(block.size));
  statistics_.requested_bytes.change(block.small, sign * static_cast<int64_t>(requested_size));
  if (block.oversize) statistics_.oversize_allocations.change(sign);
  most_in_use_ = std::max<int64_t>(most_in_use_, statistics_.allocated_bytes.all.current);
}

void CachingAllocator::return_to_pool(Block* block) {
  in_use_.erase(block->address);
  if (TinySizes::Slot* slot = block->small ? tiny_sizes_.find(block->address) : nullptr) slot->store(0, kRelaxed);
  block->requested_size = 0;
  block->written = block->range();

  const int64_t own_size = block->size;
  int64_t neighbours = 0;
  if (block->next != nullptr && block->next->is_free()) {
    remove_from_pool(block->next);
    absorb_next(block);
    ++neighbours;
  }
  if (block->previous != nullptr && block->previous->is_free()) {
    block = block->previous;
    remove_from_pool(block);
    absorb_next(block);
    ++neighbours;
  }
  const bool is_split = !block->is_whole_segment();
  statistics_.inactive_split.change(block->small, is_split - neighbours);
  statistics_.inactive_split_bytes.change(block->small, own_size - (is_split ? 0 : static_cast<int64_t>(block->size)));
  add_to_pool(block);
  if (idle_pages_.bytes_of(*block) != 0) limit_idle_pages(block, own_size);
}

// Neither block may be in a pool, whose order depends on their sizes.
void CachingAllocator::absorb_next(Block* block) {
  Block* next = block->next;
  block->size += next->size;
  block->written = block->written.joined(next->written);
  block->next = next->next;
  if (block->next != nullptr) block->next->previous = block;
  delete next;
}

// A block of `own_size` bytes has just been freed, and is now part of `freed`, which has idle pages.
void CachingAllocator::limit_idle_pages(Block* freed, size_t own_size) {
  if (!caching_) return release_pages(freed);
  if (own_size > settings_.spare && (freed_sizes_ & std::bit_floor(own_size)) == 0) {
    freed_sizes_ |= std::bit_floor(own_size);
    idle_pages_.discard(freed, pages_);
  }
  if (idle_pages_.bytes() <= settings_.spare) return;

  // Asking for the limits takes system calls, which a loop over one small tensor should not pay each time.
  const bool is_repeat = freed->small && idle_pages_.bytes() == idle_bytes_at_last_check_;
  if (!is_repeat && pages_.limits_mappings()) {
    if (idle_pages_.bytes_of(*freed) > settings_.spare) release_pages(freed);
    while (idle_pages_.bytes() > settings_.spare) release_pages(idle_pages_.oldest());
  }
  idle_bytes_at_last_check_ = idle_pages_.bytes();
  idle_pages_.offer_all_but(std::max(settings_.spare, settings_.offer_above), pages_);
}

// Whole segments go first, so that as few as possible are cut.
void CachingAllocator::shrink_to(size_t reserved_target) {
  if (reserved_bytes() <= reserved_target) return;
  std::vector<Block*> idle = idle_pages_.oldest_first();
  std::stable_partition(idle.begin(), idle.end(), [](const Block* block) { return block->is_whole_segment(); });
  for (Block* block : idle) {
    if (reserved_bytes() <= reserved_target) break;
    release_pages(block);
  }
}

void CachingAllocator::release_pages(Block* block) {
  block->is_whole_segment() ? release_segment(block) : cut_out_pages(block);
}

void CachingAllocator::release_segment(Block* block) {
  remove_from_pool(block);
  if (block->small) tiny_sizes_.remove_segment(block->address);
  statistics_.oversize_segments.change(-int64_t{segments_.extract(block->address).mapped().oversize});
  statistics_.segment.change(block->small, -1);
  statistics_.reserved_bytes.change(block->small, -static_cast<int64_t>(block->size));
  report(Action::kSegmentFree, block->address, block->size);
  pages_.unmap(reinterpret_cast<void*>(block->address), block->size);
  delete block;
}

// Unmaps the idle pages of a free block in a large segment. What lies before and after them become segments of their
// own, each with at least one block in use.
void CachingAllocator::cut_out_pages(Block* block) {
  remove_from_pool(block);
  const AddressRange whole = block->range(), cut = whole.pages_inside();
  Block *const before = block->previous, *const after = block->next;
  statistics_.inactive_split.change(false, -1);
  statistics_.inactive_split_bytes.change(false, -static_cast<int64_t>(block->size));
  delete block;

  const auto entry = std::prev(segments_.upper_bound(whole.begin));
  const uint64_t start = entry->first;
  const Segment segment = segments_.extract(entry).mapped();
  if (before != nullptr) {
    before->next = add_leftover({whole.begin, cut.begin}, before, nullptr);
    segments_[start] = {cut.begin - start, segment.first, segment.oversize};
  }
  if (after != nullptr) {
    after->previous = add_leftover({cut.end, whole.end}, nullptr, after);
    Block* first = after->previous != nullptr ? after->previous : after;
    segments_[cut.end] = {start + segment.size - cut.end, first, segment.oversize && before == nullptr};
  }
  if (before != nullptr && after != nullptr) statistics_.segment.change(false, 1);
  statistics_.reserved_bytes.change(false, -static_cast<int64_t>(cut.size()));
  report(Action::kSegmentUnmap, cut.begin, cut.size());
  pages_.unmap_part(reinterpret_cast<void*>(cut.begin), cut.size(), before == nullptr, after == nullptr);
}

// Makes a free block of what a cut has left beside a block in use. Returns null if it has left nothing.
CachingAllocator::Block* CachingAllocator::add_leftover(AddressRange range, Block* previous, Block* next) {
  if (range.size() == 0) return nullptr;
  auto* block = new Block{.address = range.begin,
                          .size = range.size(),
                          .small = false,
                          .previous = previous,
                          .next = next,
                          .written = range};
  statistics_.inactive_split.change(false, 1);
  statistics_.inactive_split_bytes.change(false, block->size);
  add_to_pool(block);
  return block;
}

void CachingAllocator::report(Action action, uint64_t address, size_t size, const Origin& origin) {
  if (ledger_.tracking())
    ledger_.observe({.address = address, .size = size, .label = origin.label, .action = action}, origin);
}

}  // namespace inductor_mem
