// The tensors on the host whose values are made up, because a large model's weights were left unwritten.
#pragma once

#include <ATen/core/Tensor.h>

namespace inductor_mem::simulator {

// True for a view of any size into such memory.
bool has_hollow_memory(const at::Tensor& tensor);

// For a host tensor that was computed from hollow memory. A large floating-point one becomes hollow too. Any other
// cannot, and the answer is then false.
bool pass_on_hollowness(const at::Tensor& result);

}  // namespace inductor_mem::simulator
