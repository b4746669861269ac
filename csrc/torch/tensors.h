// Labels the block behind a tensor. Tensors with no memory of their own (fake, sparse, empty, wrapper subclasses)
// are passed over.
#pragma once

#include <c10/core/TensorImpl.h>

namespace inductor_mem::tensors {

void relabel(const c10::TensorImpl& tensor, uint32_t site);
void refine(const c10::TensorImpl& tensor, uint32_t call_site, uint32_t site);

enum class Claim {
  kInput,        // memory from outside torch stays uncounted: it may be a mapped dataset
  kState,        // only if the tensor fills its storage; otherwise it has neighbours with other owners
  kSharedState,  // the caller has looked at the neighbours
};
// Returns false if it was refused for not filling its storage.
bool claim(const c10::TensorImpl& tensor, uint32_t owner, Claim kind);

// Counts a CPU tensor that is older than the allocator.
void adopt(const c10::TensorImpl& tensor);

// Whether its memory is on a tracked device, and has neither site nor owner.
bool is_unlabelled(const c10::TensorImpl& tensor);

// Whether its memory is on a tracked device, and not yet claimed as state.
bool awaits_state_claim(const c10::TensorImpl& tensor);

bool fills_storage(const c10::TensorImpl& tensor);

// Where its storage starts, or 0.
uint64_t storage_address(const c10::TensorImpl& tensor);

const c10::TensorImpl* gradient_of(const c10::TensorImpl& tensor);

}  // namespace inductor_mem::tensors
