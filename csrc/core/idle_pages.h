// Lists the free blocks whose pages the caching allocator could give back, the longest idle first.
//
// It counts whole 2 MiB pages only. For each block it also keeps the range that may have been written since the system
// was last told that it can reclaim it, so that the same pages are not offered again and again. Not thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <vector>

#include "core/page_source.h"

namespace inductor_mem {

struct AddressRange {
  uint64_t begin = 0, end = 0;

  size_t size() const { return end > begin ? end - begin : 0; }
  AddressRange within(AddressRange other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  // The smallest range that covers both.
  AddressRange joined(AddressRange other) const {
    if (size() == 0 || other.size() == 0) return size() == 0 ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  AddressRange pages_inside() const { return {(begin + kPage - 1) / kPage * kPage, end / kPage * kPage}; }
  AddressRange pages_touched() const {
    return size() == 0 ? *this : AddressRange{begin / kPage * kPage, (end + kPage - 1) / kPage * kPage};
  }

  static constexpr uint64_t kPage = PageSource::kHugePageSize;
};

// A Block has `range()`, an AddressRange `written`, and a `place` for this class to use. None may change while it is
// listed.
template <typename Block>
class IdlePages {
 public:
  static size_t bytes_of(const Block& block) { return block.range().pages_inside().size(); }

  // Both of these pass over a block that contains no whole page.
  void add(Block* block) {
    if (bytes_of(*block) == 0) return;
    std::list<Block*>& list = list_of(*block);
    block->place = list.insert(list.end(), block);
    bytes_ += bytes_of(*block);
    written_bytes_ += written_pages(*block).size();
  }

  void remove(Block* block) {
    if (bytes_of(*block) == 0) return;
    list_of(*block).erase(block->place);
    bytes_ -= bytes_of(*block);
    written_bytes_ -= written_pages(*block).size();
  }

  size_t bytes() const { return bytes_; }

  // Blocks whose pages were given up, or never written, count as the oldest.
  Block* oldest() const { return unwritten_.empty() ? written_.front() : unwritten_.front(); }
  std::vector<Block*> oldest_first() const {
    std::vector<Block*> blocks(unwritten_.begin(), unwritten_.end());
    blocks.insert(blocks.end(), written_.begin(), written_.end());
    return blocks;
  }

  void discard(Block* block, PageSource& source) {
    const AddressRange pages = block->range().pages_inside();
    source.discard(reinterpret_cast<void*>(pages.begin), pages.size());
    mark_unwritten(block);
  }

  // Lets the system reclaim the pages of the longest idle blocks, until it could take all but `kept_bytes`.
  void offer_all_but(size_t kept_bytes, PageSource& source) {
    while (written_bytes_ > kept_bytes) {
      Block* block = written_.front();
      const AddressRange pages = written_pages(*block);
      source.offer(reinterpret_cast<void*>(pages.begin), pages.size());
      mark_unwritten(block);
    }
  }

 private:
  static AddressRange written_pages(const Block& block) {
    return block.written.pages_touched().within(block.range().pages_inside());
  }
  std::list<Block*>& list_of(const Block& block) { return written_pages(block).size() == 0 ? unwritten_ : written_; }

  void mark_unwritten(Block* block) {
    unwritten_.splice(unwritten_.end(), list_of(*block), block->place);
    written_bytes_ -= written_pages(*block).size();
    block->written = {};
  }

  std::list<Block*> unwritten_, written_;
  size_t bytes_ = 0, written_bytes_ = 0;
};

}  // namespace inductor_mem
