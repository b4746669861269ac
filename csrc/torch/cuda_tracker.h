// Observes PyTorch's CUDA caching allocator, and writes our labels into its own history.
#pragma once

namespace inductor_mem::cuda {

// Starts observing, once, and tells the ledger what is already allocated. CUDA must be initialised. Throws if the
// allocator takes no trackers, or if this build has no CUDA part.
void follow_allocator();

}  // namespace inductor_mem::cuda
