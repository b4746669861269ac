// What is running on any thread, and what the garbage collector has been told to pass over.
//
// Locking: every function needs the GIL.
#pragma once

#include <cstdint>
#include <unordered_set>
#include <vector>

struct _object;

namespace inductor_mem::stack_reader {

// For each thread, the modules and optimizers whose methods are running, outermost first. The references are borrowed.
std::vector<std::vector<_object*>> running_objects();
std::unordered_set<uint64_t> running_calls();
std::vector<_object*> frozen_objects();
bool is_any_backward_running();

}  // namespace inductor_mem::stack_reader
