#include "torch/user_metadata.h"

#include <ATen/ThreadLocalPythonObjects.h>

#include <atomic>

#include "core/labels.h"

namespace inductor_mem {
namespace {

using ThreadState = at::impl::ThreadLocalPythonObjects;

// Short enough to need no heap when autograd copies the map, as it does for every node.
const std::string& state_key() {
  static const auto* const key = new std::string("inductor_mem");
  return *key;
}

std::atomic<size_t> live_metadata_count = 0;

// ThreadLocalDebugInfo travels the same way, but is a stack that the profiler must find itself on top of. This map
// takes entries in any order. The Python object stays null, so nothing here needs the GIL.
struct StoredMetadata : c10::SafePyObject {
  explicit StoredMetadata(UserMetadata metadata) : SafePyObject(nullptr, nullptr), value(std::move(metadata)) {
    ++live_metadata_count;
  }
  ~StoredMetadata() { --live_metadata_count; }

  const UserMetadata value;
};

}  // namespace

void set_user_metadata(UserMetadata metadata) {
  if (metadata.id != 0) {
    ThreadState::set(state_key(), std::make_shared<StoredMetadata>(std::move(metadata)));
  } else if (ThreadState::contains(state_key())) {
    ThreadState::set(state_key(), nullptr);  // torch 2.11 has no erase
  }
}

const UserMetadata* user_metadata() {
  if (live_metadata_count.load(std::memory_order_relaxed) == 0 || !ThreadState::contains(state_key())) return nullptr;
  const auto* stored = static_cast<const StoredMetadata*>(ThreadState::get(state_key()).get());
  return stored == nullptr ? nullptr : &stored->value;
}

Label compiled_label() {
  const UserMetadata* metadata = user_metadata();
  return {current_position.site, current_position.context(), metadata == nullptr ? 0 : metadata->id};
}

}  // namespace inductor_mem
