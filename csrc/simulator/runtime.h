// What the files that stand in for the CUDA runtime share.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <iterator>

namespace inductor_mem::simulator {

// Keeps a failure for cudaGetLastError, and returns the status.
cudaError_t noted(cudaError_t status);

// Fills an optional output.
template <typename Output, typename Value>
void give(Output* output, Value value) {
  if (output != nullptr) *output = value;
}

// CUDA's way to return a list of handles. Without an array, it gives the count. Spare places are set to null.
template <typename Handle, typename List>
void give_handles(Handle* handles, size_t* count, const List& list) {
  for (size_t index = 0; handles != nullptr && index < *count; ++index) {
    handles[index] = index < list.size() ? reinterpret_cast<Handle>(&*list[index]) : nullptr;
  }
  *count = handles != nullptr ? std::min(*count, list.size()) : list.size();
}

// The driver's function of this name and version, or null.
void* driver_function(const char* name);

}  // namespace inductor_mem::simulator
