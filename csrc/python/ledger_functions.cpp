// The ledger's events and recordings, for Python.
#include "python/binding.h"
#include "torch/cpu_allocator.h"
#include "torch/cuda_tracker.h"
#include "torch/process.h"
#include "torch/steps.h"

namespace inductor_mem::ledger_functions {

PyObject* as_bytes(const std::vector<Event>& events) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(events.data()), events.size() * sizeof(Event));
}

PyObject* set_tracking(PyObject*, Arguments args) {
  ledger().set_tracking(args[0] == Py_True);
  Py_RETURN_NONE;
}

PyObject* follow_cuda_allocator(PyObject*, Arguments) {
  without_gil(cuda::follow_allocator);
  Py_RETURN_NONE;
}

PyObject* take_cuda_rejections(PyObject*, Arguments) { return as_bytes(cuda::take_rejections()); }

PyObject* live_events(PyObject*, Arguments) {
  cpu::sweep_foreign_storages();
  return as_bytes(ledger().live());
}

PyObject* bytes_in_blocks_from(PyObject*, Arguments args) {
  return list_of(ledger().bytes_in_blocks_from(as_integer(args[0])),
                 [](const auto& each) { return Py_BuildValue("ik", each.first, each.second); });
}

PyObject* recent_events(PyObject*, Arguments) { return as_bytes(ledger().recent()); }

PyObject* start_recording(PyObject*, Arguments args) {
  cpu::sweep_foreign_storages();
  steps::start_afresh();
  const uint64_t key = as_integer(args[0]), folder = as_integer(args[1]), most_bytes = as_integer(args[2]);
  return PyLong_FromLong(without_gil([&] { return ledger().start_recording(key, folder, most_bytes); }));
}

PyObject* recording_progress(PyObject*, Arguments args) {
  const Ledger::RecordingResult outcome = ledger().progress(as_integer(args[0]));
  return Py_BuildValue("ki", outcome.events, outcome.error);
}

PyObject* stop_recording(PyObject*, Arguments args) {
  cpu::sweep_foreign_storages();
  cuda::wait_for_rejections();
  const uint64_t key = as_integer(args[0]);
  const Ledger::RecordingResult outcome = without_gil([&] { return ledger().stop_recording(key); });
  return Py_BuildValue("ki", outcome.events, outcome.error);
}

PyMethodDef methods[] = {
    method<set_tracking, 1>("set_tracking"),
    method<follow_cuda_allocator, 0>("follow_cuda_allocator"),
    method<live_events, 0>("live_events"),
    method<bytes_in_blocks_from, 1>("bytes_in_blocks_from"),
    method<recent_events, 0>("recent_events"),
    method<start_recording, 3>("start_recording"),
    method<recording_progress, 1>("recording_progress"),
    method<stop_recording, 1>("stop_recording"),
    method<take_cuda_rejections, 0>("take_cuda_rejections"),
    {},
};

}  // namespace inductor_mem::ledger_functions
