// The functions that inductor_mem/simulator/library.py calls, and the one behind every call that is not modelled.
#include <cstring>

#include "simulator/machine.h"
#include "simulator/runtime.h"
#include "simulator/streams.h"
#include "simulator/work.h"

namespace inductor_mem::simulator {

extern "C" {

void simulator_configure(const Card* card, Observer observer) { configure(*card, observer); }

void simulator_begin_operation() { new Operation; }

void simulator_end_operation() { delete Operation::innermost(); }

bool simulator_is_in_operation() { return Operation::innermost() != nullptr; }

int simulator_launch(cudaStream_t stream, const char* name) { return launch_kernel(stream, kernel_named(name)); }

void simulator_forget_result(uintptr_t address, size_t size) { forget_result(address, size); }

uint64_t simulator_graph_launches() { return graph_launches(); }

// The build defines each other function of CUDA's libraries as a call of this one.
int simulator_refuse(const char* call, int status) {
  if (std::strncmp(call, "cuda", 4) == 0) noted(static_cast<cudaError_t>(status));
  return refuse(call, status);
}

}  // extern "C"
}  // namespace inductor_mem::simulator
