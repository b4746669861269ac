// The Python face of the native library. inductor_mem/native/api.py documents each function.
#include "binding.h"
// Python.h asks to come first.
#include <pthread.h>

#include <algorithm>

#include "torch/cpu_allocator.h"
#include "torch/cuda_tracker.h"
#include "torch/process.h"
#include "torch/tensors.h"
#include "torch/user_metadata.h"

namespace inductor_mem {
namespace {

PyObject* as_bytes(const std::vector<Event>& events) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(events.data()), events.size() * sizeof(Event));
}

// torch's own unpacking comes with headers that triple the build time. A tensor object starts with its TensorImpl
// pointer; `initialize` checks that before anything relies on it.
PyTypeObject* tensor_type = nullptr;

const c10::TensorImpl* impl_of(PyObject* tensor) { return *reinterpret_cast<c10::TensorImpl**>(tensor + 1); }

const c10::TensorImpl* as_tensor(PyObject* object) {
  return tensor_type != nullptr && PyObject_TypeCheck(object, tensor_type) ? impl_of(object) : nullptr;
}

void before_fork() {
  cpu::before_fork();
  ledger().before_fork();
}

template <void (Ledger::*resume_ledger)()>
void after_fork() {
  (ledger().*resume_ledger)();
  cpu::after_fork();
}

namespace api {

PyObject* initialize(PyObject*, Arguments args) {
  if (!PyType_Check(args[0]) || !PyObject_TypeCheck(args[1], reinterpret_cast<PyTypeObject*>(args[0])) ||
      reinterpret_cast<uint64_t>(impl_of(args[1])) != as_integer(args[2])) {
    throw std::runtime_error("this torch lays out its tensor objects in an unknown way");
  }
  if (tensor_type == nullptr) {
    pthread_atfork(before_fork, after_fork<&Ledger::after_fork_in_parent>, after_fork<&Ledger::after_fork_in_child>);
  }
  tensor_type = reinterpret_cast<PyTypeObject*>(Py_NewRef(args[0]));
  Py_RETURN_NONE;
}

PyObject* set_tracking(PyObject*, Arguments args) {
  ledger().set_tracking(args[0] == Py_True);
  Py_RETURN_NONE;
}

PyObject* set_cpu_allocator(PyObject*, Arguments args) { return PyBool_FromLong(cpu::set_active(args[0] == Py_True)); }

PyObject* configure_cpu_allocator(PyObject*, Arguments args) {
  AllocatorSettings settings{.max_split_size = as_integer(args[0]),
                             .max_non_split_rounding = as_integer(args[1]),
                             .limit = as_integer(args[3]),
                             .collect_above = as_integer(args[4]),
                             .spare = as_integer(args[5]),
                             .huge_pages = args[6] == Py_True,
                             .offer_above = as_integer(args[7])};
  const Arguments divisions = as_items(args[2]);
  for (size_t i = 0; i < divisions.size(); ++i) settings.roundup_divisions.at(i) = as_integer(divisions[i]);
  cpu::cache().configure(settings);
  Py_RETURN_NONE;
}

PyObject* cpu_statistics(PyObject*, Arguments) {
  Statistics statistics = cpu::cache().statistics();
  PyObject* counters = checked(PyList_New(0));
  const auto add = [&](std::initializer_list<int64_t> values) {
    for (const int64_t value : values) append_new(counters, PyLong_FromLong(value));
  };
  statistics.for_each([&](const Stat& stat) { add({stat.current, stat.peak, stat.allocated, stat.freed}); });
  add({statistics.num_alloc_retries, statistics.num_ooms});
  return counters;
}

PyObject* reset_cpu_statistics(PyObject*, Arguments args) {
  cpu::cache().reset_statistics(args[0] == Py_True, args[1] == Py_True);
  Py_RETURN_NONE;
}

PyObject* empty_cpu_cache(PyObject*, Arguments) {
  cpu::cache().empty_cache();
  Py_RETURN_NONE;
}

PyObject* allocate_raw(PyObject*, Arguments args) try {
  return Py_BuildValue("kO", cpu::allocate_or_throw(as_integer(args[0])), Py_None);
} catch (const c10::OutOfMemoryError& error) {
  return Py_BuildValue("ks", 0UL, error.what_without_backtrace());
}

PyObject* release_raw(PyObject*, Arguments args) {
  cpu::cache().release(reinterpret_cast<void*>(as_integer(args[0])));
  Py_RETURN_NONE;
}

PyObject* observe_cpu_failures(PyObject*, Arguments args) {
  static PyObject* callback;
  callback = Py_NewRef(args[0]);
  cpu::set_failure_observer([](size_t requested, std::optional<size_t> room) {
    // A kernel's worker would wait for the GIL for ever if its caller, who waits for the worker, has it.
    if (!Py_IsInitialized() || PyGILState_GetThisThreadState() == nullptr) return;
    const PyGILState_STATE gil = PyGILState_Ensure();
    if (!PyErr_Occurred()) {
      PyObject* result = room ? PyObject_CallFunction(callback, "kk", requested, *room)
                              : PyObject_CallFunction(callback, "kO", requested, Py_None);
      result == nullptr ? PyErr_WriteUnraisable(callback) : Py_DecRef(result);
    }
    PyGILState_Release(gil);
  });
  Py_RETURN_NONE;
}

PyObject* follow_cuda_allocator(PyObject*, Arguments) {
  {
    WithoutGil without_gil;
    cuda::follow_allocator();
  }
  Py_RETURN_NONE;
}

PyObject* define_context(PyObject*, Arguments args) {
  label_texts().contexts.define(as_integer(args[0]), as_text(args[1]));
  Py_RETURN_NONE;
}

PyObject* define_site_metadata(PyObject*, Arguments args) {
  label_texts().site_metadata.define(as_integer(args[0]), {as_text(args[1]), args[2] == Py_True});
  Py_RETURN_NONE;
}

PyObject* set_metadata(PyObject*, Arguments args) {
  set_user_metadata({static_cast<uint32_t>(as_integer(args[0])), as_text(args[1])});
  Py_RETURN_NONE;
}

PyObject* metadata_id(PyObject*, Arguments) {
  const UserMetadata* metadata = user_metadata();
  return PyLong_FromUnsignedLong(metadata == nullptr ? 0 : metadata->id);
}

PyObject* push_context(PyObject*, Arguments args) {
  const Position next{static_cast<uint32_t>(as_integer(args[1])), static_cast<uint32_t>(as_integer(args[0])),
                      args[2] == Py_True};
  const Position& top = current_position;
  PyObject* token =
      checked(PyLong_FromUnsignedLong(uint64_t{top.running_context} << 33 | uint64_t{top.compiling} << 32 | top.site));
  current_position = next;
  return token;
}

PyObject* pop_context(PyObject*, Arguments args) {
  const uint64_t token = as_integer(args[0]);
  current_position = {static_cast<uint32_t>(token), static_cast<uint32_t>(token >> 33), (token >> 32 & 1) != 0};
  Py_RETURN_NONE;
}

// The four calls in generated code. Their `self` is the id of the graph's site 1; index 0 is "no site".
uint32_t site_id(PyObject* first_site, PyObject* index) {
  const uint64_t number = as_integer(index);
  return number == 0 ? 0 : as_integer(first_site) + number - 1;
}

// A call that began before tagging was switched on has pushed no context, and would leave its last site behind.
template <bool compiling>
PyObject* enter_site(PyObject* first_site, PyObject* index) noexcept {
  const long number = PyLong_AsLong(index);
  if (number == -1 && PyErr_Occurred()) return nullptr;
  const uint32_t site = number == 0 ? 0 : PyLong_AsLong(first_site) + number - 1;
  if (Position& position = current_position; position.running_context != 0) {
    position.site = site;
    position.compiling = compiling;
  }
  Py_RETURN_NONE;
}

PyObject* reuse(PyObject* self, Arguments args) {
  const c10::TensorImpl* tensor = current_position.running_context != 0 ? as_tensor(args[1]) : nullptr;
  if (tensor != nullptr) tensors::relabel(*tensor, site_id(self, args[0]));
  Py_RETURN_NONE;
}

PyObject* result(PyObject* self, Arguments args) {
  const c10::TensorImpl* tensor = current_position.running_context != 0 ? as_tensor(args[2]) : nullptr;
  if (tensor != nullptr) tensors::refine(*tensor, site_id(self, args[1]), site_id(self, args[0]));
  Py_RETURN_NONE;
}

PyObject* claim_state(PyObject*, Arguments args) {
  const Arguments items = as_items(args[0]), owners = as_items(args[1]);
  if (items.size() != owners.size()) throw std::invalid_argument("expected one owner for each tensor");
  bool all_claimed = true;
  for (size_t i = 0; i < items.size(); ++i) {
    const c10::TensorImpl* tensor = as_tensor(items[i]);
    if (tensor != nullptr && args[2] == Py_True) tensor = tensors::gradient_of(*tensor);
    if (tensor != nullptr) all_claimed &= tensors::claim(*tensor, as_integer(owners[i]), tensors::Claim::kState);
  }
  return PyBool_FromLong(all_claimed);
}

template <tensors::Claim kind>
PyObject* claim_one(PyObject*, Arguments args) {
  if (const c10::TensorImpl* tensor = as_tensor(args[0])) tensors::claim(*tensor, as_integer(args[1]), kind);
  Py_RETURN_NONE;
}

PyObject* claim_unowned(PyObject*, Arguments args) {
  ledger().claim_unowned(as_integer(args[0]), as_integer(args[1]), as_integer(args[2]));
  Py_RETURN_NONE;
}

PyObject* mark_step(PyObject*, Arguments args) {
  ledger().observe({.address = as_integer(args[0]), .size = as_integer(args[1]), .action = Action::kStep});
  Py_RETURN_NONE;
}

PyObject* adopt(PyObject*, Arguments args) {
  for (PyObject* item : as_items(args[0])) {
    const c10::TensorImpl* tensor = as_tensor(item);
    if (tensor == nullptr) continue;
    tensors::adopt(*tensor);
    if (const c10::TensorImpl* gradient = tensors::gradient_of(*tensor)) tensors::adopt(*gradient);
  }
  Py_RETURN_NONE;
}

PyObject* unlabelled(PyObject*, Arguments args) {
  const Arguments items = as_items(args[0]);
  PyObject* found = checked(PyList_New(0));
  for (PyObject* item : items) {
    const c10::TensorImpl* tensor = as_tensor(item);
    if (tensor != nullptr && tensors::is_unlabelled(*tensor)) append_new(found, Py_NewRef(item));
  }
  return found;
}

PyObject* is_claimed_state(PyObject*, Arguments args) {
  for (PyObject* item : as_items(args[0])) {
    const c10::TensorImpl* tensor = as_tensor(item);
    if (tensor != nullptr ? tensors::awaits_state_claim(*tensor) : PyList_Check(item)) Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
}

PyObject* sites_of_unclaimed_gradients(PyObject*, Arguments args) {
  const Arguments items = as_items(args[0]);
  PyObject* sites = checked(PyList_New(0));
  for (PyObject* item : items) {
    const c10::TensorImpl* tensor = as_tensor(item);
    const c10::TensorImpl* gradient = tensor == nullptr ? nullptr : tensors::gradient_of(*tensor);
    if (gradient == nullptr || !tensors::awaits_state_claim(*gradient)) continue;
    const auto block = ledger().find(tensors::storage_address(*gradient));
    append_new(sites, PyLong_FromUnsignedLong(block ? block->label.site : 0));
  }
  return sites;
}

PyObject* fills_storage(PyObject*, Arguments args) {
  const c10::TensorImpl* tensor = as_tensor(args[0]);
  return PyBool_FromLong(tensor != nullptr && tensors::fills_storage(*tensor));
}

PyObject* storage_address(PyObject*, Arguments args) {
  const c10::TensorImpl* tensor = as_tensor(args[0]);
  return PyLong_FromUnsignedLong(tensor == nullptr ? 0 : tensors::storage_address(*tensor));
}

// Filtering in Python would let other threads run while the list holds their half-built tuples, which crashes them.
PyObject* instances_of(PyObject*, Arguments args) {
  const Arguments types = as_items(args[1]);
  PyObject* found = checked(PyList_New(0));
  PyObject* everything = checked(PyObject_CallNoArgs(args[0]));
  for (PyObject* object : as_items(everything)) {
    const auto is_instance = [&](PyObject* type) {
      return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type));
    };
    if (std::any_of(types.begin(), types.end(), is_instance)) append_new(found, Py_NewRef(object));
  }
  Py_DECREF(everything);
  return found;
}

PyObject* live_events(PyObject*, Arguments) {
  cpu::sweep_foreign_storages();
  return as_bytes(ledger().live());
}

PyObject* recent_events(PyObject*, Arguments) { return as_bytes(ledger().recent()); }

PyObject* cpu_segments(PyObject*, Arguments) {
  PyObject* segments = checked(PyList_New(0));
  for (const auto& segment : cpu::cache().segments()) {
    PyObject* blocks = checked(PyList_New(0));
    for (const auto& block : segment.blocks) {
      append_new(blocks, Py_BuildValue("kkk", block.address, block.size, block.requested_size));
    }
    append_new(segments,
               Py_BuildValue("kkON", segment.address, segment.size, segment.small ? Py_True : Py_False, blocks));
  }
  return segments;
}

PyObject* start_recording(PyObject*, Arguments args) {
  cpu::sweep_foreign_storages();
  return PyLong_FromLong(
      ledger().start_recording(as_integer(args[0]), static_cast<int>(as_integer(args[1])), as_integer(args[2])));
}

PyObject* recording_progress(PyObject*, Arguments args) {
  const Ledger::RecordingResult outcome = ledger().progress(as_integer(args[0]));
  return Py_BuildValue("ki", outcome.events, outcome.error);
}

PyObject* stop_recording(PyObject*, Arguments args) {
  cpu::sweep_foreign_storages();
  const Ledger::RecordingResult outcome = ledger().stop_recording(as_integer(args[0]));
  return Py_BuildValue("ki", outcome.events, outcome.error);
}

}  // namespace api

PyObject* site_functions(PyObject*, Arguments args) {
  static PyMethodDef calls[] = {{"site", api::enter_site<false>, METH_O, nullptr},
                                {"launch", api::enter_site<true>, METH_O, nullptr},
                                method<api::reuse, 2>("reuse"),
                                method<api::result, 3>("result")};
  as_integer(args[0]);
  PyObject* functions = checked(PyList_New(0));
  for (PyMethodDef& call : calls) append_new(functions, PyCFunction_New(&call, args[0]));
  return functions;
}

PyMethodDef methods[] = {
    method<api::initialize, 3>("initialize"),
    method<api::set_tracking, 1>("set_tracking"),
    method<api::set_cpu_allocator, 1>("set_cpu_allocator"),
    method<api::configure_cpu_allocator, 8>("configure_cpu_allocator"),
    method<api::cpu_statistics, 0>("cpu_statistics"),
    method<api::reset_cpu_statistics, 2>("reset_cpu_statistics"),
    method<api::empty_cpu_cache, 0>("empty_cpu_cache"),
    method<api::allocate_raw, 1>("allocate_raw"),
    method<api::release_raw, 1>("release_raw"),
    method<api::observe_cpu_failures, 1>("observe_cpu_failures"),
    method<api::follow_cuda_allocator, 0>("follow_cuda_allocator"),
    method<api::define_context, 2>("define_context"),
    method<api::define_site_metadata, 3>("define_site_metadata"),
    method<api::set_metadata, 2>("set_metadata"),
    method<api::metadata_id, 0>("metadata_id"),
    method<api::push_context, 3>("push_context"),
    method<api::pop_context, 1>("pop_context"),
    method<site_functions, 1>("site_functions"),
    method<api::claim_state, 3>("claim_state"),
    method<api::claim_one<tensors::Claim::kSharedState>, 2>("claim_shared_state"),
    method<api::claim_one<tensors::Claim::kInput>, 2>("claim_input"),
    method<api::claim_unowned, 3>("claim_unowned"),
    method<api::mark_step, 2>("mark_step"),
    method<api::adopt, 1>("adopt"),
    method<api::unlabelled, 1>("unlabelled"),
    method<api::is_claimed_state, 1>("is_claimed_state"),
    method<api::sites_of_unclaimed_gradients, 1>("sites_of_unclaimed_gradients"),
    method<api::fills_storage, 1>("fills_storage"),
    method<api::storage_address, 1>("storage_address"),
    method<api::instances_of, 2>("instances_of"),
    method<api::live_events, 0>("live_events"),
    method<api::recent_events, 0>("recent_events"),
    method<api::cpu_segments, 0>("cpu_segments"),
    method<api::start_recording, 3>("start_recording"),
    method<api::recording_progress, 1>("recording_progress"),
    method<api::stop_recording, 1>("stop_recording"),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_inductor_mem_native", nullptr, -1, methods};

}  // namespace
}  // namespace inductor_mem

PyMODINIT_FUNC PyInit__inductor_mem_native() { return PyModule_Create(&inductor_mem::definition); }
