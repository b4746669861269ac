// Compiled with stack_reader.cpp, because Python's internal headers need this macro before any other header.
#define Py_BUILD_CORE
#include "python/frames.h"
// Python.h asks to come first.
#include "python/all_threads.h"

#ifdef INDUCTOR_MEM_READS_FRAMES

#include "python/reader_state.h"
#include "python/threads.h"

namespace inductor_mem::stack_reader {
namespace {

template <typename Visit>
void for_each_thread(Visit visit) {
  if (!is_started()) return;
  for (PyThreadState* thread : python::all_threads()) visit(thread);
}

}  // namespace

std::vector<std::vector<PyObject*>> running_objects() {
  std::vector<std::vector<PyObject*>> stacks;
  for_each_thread([&](PyThreadState* thread) {
    std::vector<PyObject*> stack;
    for_each_frame(thread, [&](Frame frame, Code code) {
      PyObject* const self = self_of(frame, code);
      if (code.mark == Mark::kInit && reader->is_module(self)) return stack.clear();
      const bool is_wanted = reader->is_module(self) || reader->is_optimizer(self);
      if (is_wanted && (stack.empty() || stack.back() != self)) stack.push_back(self);
    });
    stacks.emplace_back(stack.rbegin(), stack.rend());
  });
  return stacks;
}

std::unordered_set<uint64_t> running_calls() {
  std::unordered_set<uint64_t> calls;
  for_each_thread([&](PyThreadState* thread) {
    for_each_frame(thread, [&](Frame frame, Code code) { calls.insert(call_at(frame, code, false).id); });
  });
  return calls;
}

std::vector<PyObject*> frozen_objects() {
  std::vector<PyObject*> objects;
  if (is_started()) python::for_each_frozen_object([&](PyObject* object) { objects.push_back(object); });
  return objects;
}

bool is_any_backward_running() {
  bool is_running = false;
  for_each_thread([&](PyThreadState* thread) {
    for_each_frame(thread, [&](Frame, Code code) { is_running |= code.mark == Mark::kBackwardEntry; });
  });
  return is_running;
}

}  // namespace inductor_mem::stack_reader

#else

namespace inductor_mem::stack_reader {

std::vector<std::vector<PyObject*>> running_objects() { return {}; }
std::unordered_set<uint64_t> running_calls() { return {}; }
std::vector<PyObject*> frozen_objects() { return {}; }
bool is_any_backward_running() { return false; }

}  // namespace inductor_mem::stack_reader

#endif
