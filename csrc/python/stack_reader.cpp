// Compiled on its own, because Python's internal headers need this macro before any other header.
#define Py_BUILD_CORE
#include "python/frames.h"
// Python.h asks to come first.
#include "python/stack_reader.h"

#ifdef INDUCTOR_MEM_READS_FRAMES

#include "python/code_table.h"
#include "python/object_table.h"

namespace inductor_mem::stack_reader {
namespace {

using python::Frame;

struct Reader {
  Reader(Settings given, LabelIds& ids) : settings(std::move(given)), ids(ids) {}

  const Settings settings;
  LabelIds& ids;
  CodeTable codes{settings, lock_for_fork()};
  ObjectTable objects{ids, lock_for_fork()};
  SharedCache<11> places;  // by the instructions that give their lines
  SharedCache<10> paths;   // by the instructions of the same frames
  destructor free_code = nullptr;

  bool is_module(PyObject* object) const { return is_instance(object, settings.module_type); }
  bool is_optimizer(PyObject* object) const { return is_instance(object, settings.optimizer_type); }

  static bool is_instance(PyObject* object, PyObject* type) {
    return object != nullptr && PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(type));
  }
};

Reader* reader = nullptr;  // never destroyed, because code objects are freed until the process ends
std::atomic<bool> started = false;

uintptr_t address_of(const void* object) { return reinterpret_cast<uintptr_t>(object); }

PyObject* self_of(Frame frame, Code code) { return code.self_slot < 0 ? nullptr : frame.variable(code.self_slot); }

PyThreadState* this_thread() { return is_started() ? PyGILState_GetThisThreadState() : nullptr; }

// A loop's calls all get the same frame address. Each has a new dict for its keywords, which tells them apart.
Call call_at(Frame frame, Code code, bool is_own_thread = true) {
  PyObject* const self = self_of(frame, code);
  Call call{frame.address(), mix(mix(frame.address(), code.serial), address_of(self)), code.mark == Mark::kStep, self};
  if (code.mark != Mark::kModuleCall && code.mark != Mark::kCompiledCall) return call;
  const int args_slot = code.mark == Mark::kModuleCall ? 1 : 0;
  PyObject *args = frame.variable(args_slot), *keywords = frame.variable(args_slot + 1);
  if (args == nullptr || keywords == nullptr || !PyTuple_CheckExact(args) || !PyDict_CheckExact(keywords)) return call;
  if (is_own_thread) python::give_version(keywords);
  call.id = mix(mix(call.id, address_of(keywords) ^ python::version_of(keywords)), address_of(args));
  call.args = args;
  call.keywords = keywords;
  return call;
}

struct Instruction {
  PyCodeObject* code = nullptr;
  uint32_t serial = 0;
  int offset = 0;

  uint64_t key() const { return uint64_t{serial} << 32 | static_cast<uint32_t>(offset); }
  LabelIds::Line line() const {
    if (code == nullptr) return {};
    const int number = PyCode_Addr2Line(code, offset);
    return {characters_of(code->co_filename), number > 0 ? number : code->co_firstlineno};
  }
};

// Takes a thread's frames, innermost first, and keeps what they say.
class Walk {
 public:
  explicit Walk(bool needs_gradients) : needs_gradients_(needs_gradients) {}

  // Returns false if the frames beyond this one can only add the user's line.
  bool visit(Frame frame, Code code) {
    // Most frames lie beyond the innermost module. Their objects are rarely in the processor's cache, and are left
    // alone.
    switch (code.mark) {
      case Mark::kNone: break;
      case Mark::kModuleCall:
        call_ = {frame, code};
        bare_forward_.reset();
        break;
      case Mark::kForward: bare_forward_ = {frame, code}; break;
      case Mark::kStep:
        if (reader->is_optimizer(self_of(frame, code))) return visit_step(frame, code);
        break;
      case Mark::kInit:
        // A module that is being built has no name yet, and neither have its parts.
        if (stranger_ != nullptr && reader->is_module(self_of(frame, code))) stranger_ = nullptr;
        break;
      case Mark::kFunctionBackward: function_context_ = self_of(frame, code); break;
      case Mark::kCheckpoint: reading_.is_in_checkpoint = true; break;
      case Mark::kGivesRole: reading_.role_giver = &reader->settings.landmarks[code.landmark]; break;
      default: break;
    }
    const bool wants_module = module_.context == 0 || (reading_.is_in_checkpoint && reading_.checkpoint_context == 0);
    if (wants_module && code.self_slot >= 0) visit_method(code, self_of(frame, code));
    return true;
  }

  void visit_line(Frame frame, Code code) {
    if (users_.code != nullptr || (code.author != Author::kUser && own_.code != nullptr)) return;
    if (code.author == Author::kHidden ? innermost_.code != nullptr : !frame.has_begun()) return;
    const Instruction instruction{frame.code(), code.serial, frame.offset()};
    if (innermost_.code == nullptr) innermost_ = instruction;
    if (code.author != Author::kHidden && own_.code == nullptr) own_ = instruction;
    if (code.author == Author::kUser) users_ = instruction;
  }

  // A thread that runs only torch's code, as a data loader's does, has one of torch's lines rather than none.
  uint32_t place() const {
    const Instruction& line = own_.code != nullptr ? own_ : innermost_;
    const Instruction users = users_.key() == line.key() ? Instruction{} : users_;
    const uint64_t key = mix(mix(1, line.key()), users.key());
    if (const auto known = reader->places.find(key)) return *known;
    const uint32_t place = reader->ids.place({line.line(), users.line()});
    reader->places.put(key, place);
    return place;
  }

  Reading finish() {
    reading_.has_own_line = own_.code != nullptr;
    reading_.place = place();
    if (stranger_ != nullptr) module_ = meet(stranger_, "");
    if (stranger_ != nullptr && has_stranger_called_checkpoint_) reading_.checkpoint_context = module_.context;
    reading_.context = module_.context;
    reading_.op = module_.op;
    if (function_context_ != nullptr) reading_.function_op = reader->ids.text(Py_TYPE(function_context_)->tp_name);
    if (is_in_call()) reading_.call = call_at(call_->first, call_->second);
    return reading_;
  }

 private:
  // A model may also be run by calling its forward directly.
  bool is_in_call() {
    if (const auto forward = std::exchange(bare_forward_, std::nullopt)) {
      if (reader->is_module(self_of(forward->first, forward->second))) call_ = forward;
    }
    return call_.has_value();
  }

  void visit_method(Code code, PyObject* self) {
    const auto cached = self == nullptr ? std::nullopt : reader->objects.find_cached(address_of(self));
    if (cached ? cached->is_optimizer : !reader->is_module(self)) return;
    if (const auto name = cached ? cached : reader->objects.find(address_of(self))) {
      if (module_.context == 0) module_ = *name;
      if (reading_.is_in_checkpoint) reading_.checkpoint_context = name->context;
      if (code.mark == Mark::kMovesState) reader->objects.note_moved_state(name->context);
      return;
    }
    // Methods such as to() run on layers that are not yet in their model, so they are no reason to name one.
    const bool is_call = code.mark == Mark::kModuleCall || code.mark == Mark::kForward;
    const bool is_in_use = is_call || (code.author != Author::kHidden && code.mark != Mark::kInit);
    if (is_in_use && module_.context == 0 && stranger_ == nullptr &&
        !reader->objects.is_passed_over(Py_TYPE(self)->tp_name)) {
      stranger_ = self;
      has_stranger_called_checkpoint_ = reading_.is_in_checkpoint;
    }
  }

  // A closure runs the model within the step. It is told by that call, or as foreign code that needs gradients.
  bool visit_step(Frame frame, Code code) {
    PyObject* const optimizer = self_of(frame, code);
    const bool is_in_closure = needs_gradients_ && own_.code != nullptr && own_.code != frame.code();
    if (is_in_call() || is_in_closure) return false;
    stranger_ = nullptr;
    const auto name = reader->objects.find(address_of(optimizer));
    module_ = name ? *name : meet(optimizer, ".step");
    call_ = {frame, code};
    return false;
  }

  Name meet(PyObject* object, const char* op_suffix) const {
    const char* class_name = Py_TYPE(object)->tp_name;
    return {reader->objects.meet(address_of(object), class_name, module_.context),
            reader->ids.text(std::string(class_name) + op_suffix)};
  }

  const bool needs_gradients_;
  bool has_stranger_called_checkpoint_ = false;
  Reading reading_;
  Instruction innermost_, own_, users_;
  Name module_;
  PyObject *stranger_ = nullptr, *function_context_ = nullptr;
  std::optional<std::pair<Frame, Code>> call_, bare_forward_;
};

template <typename Visit>
void for_each_frame(PyThreadState* thread, Visit visit) {
  for (Frame frame = Frame::innermost(thread); frame; frame = frame.caller()) {
    visit(frame, reader->codes.find(frame.code()));
  }
}

template <typename Visit>
void for_each_thread(Visit visit) {
  PyThreadState* thread = is_started() ? PyInterpreterState_ThreadHead(PyInterpreterState_Get()) : nullptr;
  for (; thread != nullptr; thread = PyThreadState_Next(thread)) visit(thread);
}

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

uint32_t context_of(PyObject* module) {
  if (const auto name = reader->objects.find(address_of(module))) return name->context;
  const char* class_name = Py_TYPE(module)->tp_name;
  return reader->objects.is_passed_over(class_name) ? 0 : reader->objects.meet(address_of(module), class_name, 0);
}

// The headers may be those of another patch release than the running interpreter, with other layouts.
bool agrees_with_interpreter() {
  PyObject* version = PySys_GetObject("hexversion");
  if (version == nullptr || PyLong_AsLong(version) != PY_VERSION_HEX) return false;
  PyCodeObject* code = PyFrame_GetCode(PyEval_GetFrame());
  const Frame frame = Frame::innermost(PyThreadState_Get());
  const bool agrees = frame && frame.code() == code &&
                      PyCode_Addr2Line(code, frame.offset()) == PyFrame_GetLineNumber(PyEval_GetFrame());
  Py_DECREF(code);
  return agrees;
}

}  // namespace

bool start(Settings settings, LabelIds& ids) {
  if (reader != nullptr) return started = true;
  if (!agrees_with_interpreter()) return false;
  reader = new Reader(std::move(settings), ids);
  // A reader without the GIL cannot take a reference to a code object, so it has to hear when one is freed.
  reader->free_code = std::exchange(PyCode_Type.tp_dealloc, [](PyObject* code) {
    reader->codes.forget(code);
    reader->free_code(code);
  });
  return started = true;
}

void stop() { started = false; }

bool is_started() { return started.load(std::memory_order_acquire); }

Reading read(bool is_in_backward, bool needs_gradients) {
  PyThreadState* thread = this_thread();
  if (thread == nullptr || !Frame::innermost(thread)) return {};
  Walk walk(needs_gradients);
  bool wants_more = true;
  for (Frame frame = Frame::innermost(thread); frame; frame = frame.caller()) {
    const Code code = reader->codes.find(frame.code());
    if (code.mark == Mark::kJobEntry || (is_in_backward && code.mark == Mark::kBackwardEntry)) break;
    walk.visit_line(frame, code);
    wants_more = wants_more && walk.visit(frame, code);
  }
  return walk.finish();
}

uint32_t begin(const Call& call) {
  if (const auto name = reader->objects.find(address_of(call.module))) {
    reader->objects.note_call(name->context);
    return name->context;
  }
  return context_of(call.module);
}

bool is_running(const Call& call) {
  PyThreadState* thread = this_thread();
  if (thread == nullptr) return false;
  Frame frame = Frame::innermost(thread);
  while (frame && frame.address() != call.frame) frame = frame.caller();
  return frame && call_at(frame, reader->codes.find(frame.code())).id == call.id;
}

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

void name_object(PyObject* object, uint32_t context, uint32_t op) {
  if (reader != nullptr) reader->objects.name(address_of(object), {context, op, reader->is_optimizer(object)});
}

void forget_object(uintptr_t address) {
  if (reader != nullptr) reader->objects.forget(address);
}

void pass_over_class(const std::string& name) {
  if (reader != nullptr) reader->objects.pass_over(name);
}

bool has_strangers() { return is_started() && reader->objects.has_strangers(); }

bool has_moved_state() { return is_started() && reader->objects.has_moved_state(); }

std::vector<Stranger> take_strangers() { return reader ? reader->objects.take_strangers() : std::vector<Stranger>(); }

std::unordered_set<uint32_t> take_moved_contexts() {
  return reader ? reader->objects.take_moved_contexts() : std::unordered_set<uint32_t>();
}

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

bool is_users_file(PyObject* path) {
  return is_started() && reader->codes.author_of(characters_of(path)) == Author::kUser;
}

}  // namespace inductor_mem::stack_reader

#else

namespace inductor_mem::stack_reader {

bool start(Settings, LabelIds&) { return false; }
void stop() {}
bool is_started() { return false; }
Reading read(bool, bool) { return {}; }
uint32_t begin(const Call&) { return 0; }
bool is_running(const Call&) { return false; }
std::optional<uint32_t> calling_context() { return std::nullopt; }
std::optional<OutermostCall> outermost_call(uint64_t) { return std::nullopt; }
Caller innermost_caller() { return {}; }
void name_object(PyObject*, uint32_t, uint32_t) {}
void forget_object(uintptr_t) {}
void pass_over_class(const std::string&) {}
bool has_strangers() { return false; }
bool has_moved_state() { return false; }
std::vector<Stranger> take_strangers() { return {}; }
std::unordered_set<uint32_t> take_moved_contexts() { return {}; }
std::vector<std::vector<PyObject*>> running_objects() { return {}; }
std::unordered_set<uint64_t> running_calls() { return {}; }
std::vector<PyObject*> frozen_objects() { return {}; }
bool is_any_backward_running() { return false; }
bool is_users_file(PyObject*) { return false; }

}  // namespace inductor_mem::stack_reader

#endif

namespace inductor_mem::stack_reader {

std::u32string characters_of(PyObject* text) {
  std::u32string characters(PyUnicode_GET_LENGTH(text), 0);
  for (size_t i = 0; i < characters.size(); ++i) characters[i] = PyUnicode_READ_CHAR(text, i);
  return characters;
}

SpinLock& lock_for_fork() {
  static SpinLock mutex;
  return mutex;
}

}  // namespace inductor_mem::stack_reader
