// Tells the workspace that torch takes for cuBLAS, within a thread's first product on a stream, from that product's
// own tensors. Only the native stack shows the difference. Unwinding it takes microseconds, so that is done only for
// the first few blocks of a likely size at each site.
#pragma once

#include <dlfcn.h>
#include <unwind.h>

#include <algorithm>
#include <vector>

#include "core/shared_cache.h"
#include "torch/autograd_observer.h"

namespace inductor_mem::cublas {

inline std::vector<const void*> workspace_functions;

inline void find_functions() {
  void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) return;
  for (const char* name : {"_ZN2at4cuda24getCurrentCUDABlasHandleEv", "_ZN2at4cuda24getCurrentCUDABlasHandleEb",
                           "_ZN2at4cuda22getCUDABlasLtWorkspaceEv"}) {
    if (const void* function = dlsym(library, name)) workspace_functions.push_back(function);
  }
}

inline bool is_below_workspace_function() {
  struct Search {
    int frames_left = 16;
    bool is_found = false;
  } search;
  const auto visit = [](_Unwind_Context* frame, void* state) {
    auto& search = *static_cast<Search*>(state);
    search.is_found = std::ranges::count(workspace_functions, reinterpret_cast<void*>(_Unwind_GetRegionStart(frame)));
    return search.is_found || --search.frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  _Unwind_Backtrace(visit, &search);
  return search.is_found;
}

inline bool is_workspace(uint32_t site, uint64_t size, uint64_t stream) {
  constexpr uint64_t kLooks = 8;
  static SharedCache<12> looks;
  static SharedCache<6> workspace_sizes;
  // By default it has 1 MiB or more. For determinism, CUBLAS_WORKSPACE_CONFIG may also be :16:8.
  if (size != 16 * 1024 * 8 && (size < (1 << 20) || size % 1024 != 0)) return false;
  // torch drops its workspaces at times, and any product may take the next. Large blocks are few enough to look at all.
  if (!workspace_sizes.find(size) || size < (8 << 20)) {
    const uint64_t key = mix(mix(mix(site, size), stream), autograd::next_node().thread);
    const uint64_t count = looks.find(key).value_or(0);
    if (count >= kLooks) return false;
    looks.put(key, count + 1);
  }
  const bool is_found = is_below_workspace_function();
  if (is_found) workspace_sizes.put(size, 1);
  return is_found;
}

}  // namespace inductor_mem::cublas
