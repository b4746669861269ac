// Observes PyTorch's CUDA caching allocator, and writes our labels into its own history.
#pragma once

#include <vector>

#include "core/event.h"

namespace inductor_mem::cuda {

// Starts observing, once, and tells the ledger what is already allocated. CUDA must be initialised. Throws if the
// allocator takes no trackers, or if this build has no CUDA part.
void follow_allocator();

// The requests that throw_on_cudamalloc_oom has rejected since the last call, as out-of-memory events.
std::vector<Event> take_rejections();
// Returns once the ledger has all of those.
void wait_for_rejections();

// For a block that compiled code reuses: puts this thread's torch.cuda.memory._set_memory_metadata before the label's
// tag, as an allocation does. A block on the CPU is left alone.
void add_stock_metadata(uint64_t address, Label& label);

}  // namespace inductor_mem::cuda
