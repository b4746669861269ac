// Compiled with stack_reader.cpp, because Python's internal headers need this macro before any other header.
#define Py_BUILD_CORE
#include "python/frames.h"
// Python.h asks to come first.
#include "python/callers.h"

#ifdef INDUCTOR_MEM_READS_FRAMES

#include "python/stack_walk.h"

namespace inductor_mem::stack_reader {
namespace {

// Visits the frames from `first` outwards that are the job's own, or a library's.
template <typename Visit>
void for_each_job_frame(Frame first, Visit visit) {
  for (Frame frame = first; frame; frame = frame.caller()) {
    const Code code = reader->codes.find(frame.code());
    if (code.mark == Mark::kJobEntry) break;
    if (code.author != Author::kHidden && frame.has_begun()) visit(frame, code);
  }
}

// The path is made of lines, because the interpreter moves a call to another instruction once it has run a few times.
// Finding a line is slow, so each list of instructions is looked up only once.
Caller caller_from(Frame first) {
  Walk walk(false);
  uint64_t key = 1;
  for_each_job_frame(first, [&](Frame frame, Code code) {
    walk.visit_line(frame, code);
    key = mix(key, Instruction{frame.code(), code.serial, frame.offset()}.key());
  });
  const uint32_t place = key == 1 ? 0 : walk.place();
  if (const auto known = reader->paths.find(key)) return {*known, place};
  uint64_t path = 1;
  for_each_job_frame(first, [&](Frame frame, Code code) {
    path = mix(mix(path, code.serial), PyCode_Addr2Line(frame.code(), frame.offset()));
  });
  reader->paths.put(key, path);
  return {path, place};
}

// Dynamo makes a new code object for each compile, with the file and the first line of the original.
uint64_t function_of(PyCodeObject* code) { return mix(mix(1, address_of(code->co_filename)), code->co_firstlineno); }

}  // namespace

std::optional<uint32_t> calling_context() {
  PyThreadState* thread = this_thread();
  if (thread == nullptr) return std::nullopt;
  std::optional<uint32_t> without_named_module = 0;
  for (Frame frame = Frame::innermost(thread); frame; frame = frame.caller()) {
    const Code code = reader->codes.find(frame.code());
    PyObject* const self = code.mark == Mark::kModuleCall ? self_of(frame, code) : nullptr;
    if (self == nullptr) continue;
    if (const auto name = reader->objects.find(address_of(self))) return name->context;
    if (!reader->objects.is_passed_over(Py_TYPE(self)->tp_name)) return std::nullopt;
    without_named_module = std::nullopt;  // the outermost caller of a graph is named, even if it has no state
  }
  return without_named_module;
}

std::optional<OutermostCall> outermost_call(uint64_t known_id) {
  PyThreadState* thread = this_thread();
  if (thread == nullptr) return std::nullopt;
  std::optional<std::pair<Frame, Code>> outermost;
  PyCodeObject *inner = nullptr, *callee = nullptr;
  for_each_frame(thread, [&](Frame frame, Code code) {
    const bool is_call = code.mark == Mark::kModuleCall || code.mark == Mark::kCompiledCall;
    if (is_call || (code.mark == Mark::kForward && reader->is_module(self_of(frame, code)))) {
      outermost = {frame, code};
      callee = inner;
    }
    inner = frame.code();
  });
  if (!outermost) return std::nullopt;
  const auto [frame, code] = *outermost;
  const Call call = call_at(frame, code);
  if (call.id == known_id) return std::nullopt;
  OutermostCall found{.id = call.id, .is_model = call.module != nullptr, .caller = caller_from(frame.caller())};
  found.is_bare_forward = code.mark == Mark::kForward;
  found.callee = found.is_model ? address_of(call.module) : callee == nullptr ? 0 : function_of(callee);
  found.context = found.is_model ? context_of(call.module) : 0;
  return found;
}

Caller innermost_caller() {
  PyThreadState* thread = this_thread();
  return thread == nullptr ? Caller{} : caller_from(Frame::innermost(thread));
}

}  // namespace inductor_mem::stack_reader

#else

namespace inductor_mem::stack_reader {

std::optional<uint32_t> calling_context() { return std::nullopt; }
std::optional<OutermostCall> outermost_call(uint64_t) { return std::nullopt; }
Caller innermost_caller() { return {}; }

}  // namespace inductor_mem::stack_reader

#endif
