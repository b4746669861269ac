// Where the calling thread is in compiled code, and the texts behind the ids that stock CUDA snapshots must show.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <set>
#include <string>

#include "core/event.h"

namespace inductor_mem {

// Plain integers, so that it can still be read while the thread's other thread-locals are being destroyed.
struct Position {
  uint32_t site = 0;
  // Contexts come in pairs: an id for running, and the next one for compiling.
  uint32_t running_context = 0;
  bool compiling = false;

  uint32_t context() const { return running_context == 0 ? 0 : running_context + compiling; }
};

// The top of the thread's compile-context stack. Whoever replaces it keeps the one beneath, and puts it back.
inline thread_local Position current_position;

// Values by id, in pages that double in size and never move, so that reading takes no lock. One thread at a time
// defines an id, before any other is told of it. A reader may hold a value at any time, so none is ever freed; but
// equal values are kept once, and after a reset of the compiler the same ones come again.
template <typename Value>
class IdTable {
 public:
  void define(uint32_t id, Value value) {
    auto& page = pages_[std::bit_width(id)];
    if (page.load() == nullptr) page.store(new const Value* [std::bit_floor(id | 1u)] {});
    page.load()[id - std::bit_floor(id)] = &*values_.insert(std::move(value)).first;
  }

  const Value* find(uint32_t id) const {
    const Value** page = pages_[std::bit_width(id)].load(std::memory_order_acquire);
    return page == nullptr ? nullptr : page[id - std::bit_floor(id)];
  }

 private:
  std::atomic<const Value**> pages_[33] = {};
  std::set<Value> values_;
};

struct LabelTexts {
  // Metadata written inside compiled code, which extends the thread's own or replaces it.
  struct SiteMetadata {
    std::string text;
    bool replaces = false;

    auto operator<=>(const SiteMetadata&) const = default;
  };

  // Writes what is known of the label over the two strings, and leaves the rest alone.
  void describe(const Label& label, std::string& context, std::string& metadata) const {
    if (const std::string* text = contexts.find(label.context); text != nullptr && !text->empty()) context = *text;
    if (const SiteMetadata* inner = site_metadata.find(label.site)) {
      if (inner->replaces) metadata.clear();
      if (!metadata.empty()) metadata += '/';
      metadata += inner->text;
    }
  }

  IdTable<std::string> contexts;
  IdTable<SiteMetadata> site_metadata;
};

}  // namespace inductor_mem
