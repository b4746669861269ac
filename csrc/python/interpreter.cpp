// Compiled with stack_reader.cpp, because Python's internal headers need this macro before any other header.
#define Py_BUILD_CORE
#include "python/frames.h"
// Python.h asks to come first.
#include <algorithm>

#include "python/interpreter.h"

#ifdef INDUCTOR_MEM_READS_FRAMES
#include "python/threads.h"
#endif

namespace inductor_mem::interpreter {

#ifdef INDUCTOR_MEM_READS_FRAMES

namespace {

using python::Frame;

Scope scope_in(Frame frame) {
  PyCodeObject* const code = frame.code();
  Scope scope{Frame::function_name(code), code->co_filename, {}};
  for (int index = 0; index < Frame::slot_count(code); ++index) {
    if (PyObject* value = frame.slot(index)) scope.variables.push_back({Frame::slot_name(code, index), value});
  }
  return scope;
}

}  // namespace

std::vector<Scope> running_scopes() {
  std::vector<Scope> scopes;
  for (PyThreadState* thread : python::all_threads()) {
    for (Frame frame = Frame::innermost(thread); frame; frame = frame.caller()) {
      if (frame.has_begun()) scopes.push_back(scope_in(frame));
    }
  }
  std::ranges::reverse(scopes);
  return scopes;
}

std::optional<Scope> scope_of(PyObject* object) {
  const Frame frame = Frame::within(object);
  return frame ? std::optional(scope_in(frame)) : std::nullopt;
}

std::vector<PyObject*> handled_exceptions() {
  std::vector<PyObject*> exceptions;
  for (PyThreadState* thread : python::all_threads()) {
    for (const _PyErr_StackItem* item = thread->exc_info; item != nullptr; item = item->previous_item) {
      if (item->exc_value != nullptr && item->exc_value != Py_None) exceptions.push_back(item->exc_value);
    }
  }
  return exceptions;
}

bool for_each_tracked_object(const std::function<void(PyObject*)>& visit) {
  return python::for_each_collectable_object(PyInterpreterState_Get()->gc, visit);
}

#else

std::vector<Scope> running_scopes() { return {}; }
std::optional<Scope> scope_of(PyObject*) { return std::nullopt; }
std::vector<PyObject*> handled_exceptions() { return {}; }
bool for_each_tracked_object(const std::function<void(PyObject*)>&) { return false; }

#endif

}  // namespace inductor_mem::interpreter
