// The marks of steps, and samples of memory, for Python.
#include "python/binding.h"
#include "torch/process.h"
#include "torch/steps.h"

namespace inductor_mem::step_functions {

PyObject* mark_step(PyObject*, Arguments args) {
  ledger().observe({.address = as_integer(args[0]), .size = as_integer(args[1]), .action = Action::kStep});
  steps::after_optimizer_step(as_integer(args[0]));
  Py_RETURN_NONE;
}

PyObject* mark_user_step(PyObject*, Arguments) {
  steps::mark_user_step();
  Py_RETURN_NONE;
}

PyObject* tag_origin(PyObject*, Arguments) {
  const steps::TagOrigin origin = steps::tag_origin();
  if (origin.path == 0) Py_RETURN_NONE;
  return Py_BuildValue("kI", origin.path, origin.site);
}

PyObject* mark_tag_end(PyObject*, Arguments args) {
  const Arguments origin = as_items(args[0]);
  if (origin.size() != 2 || !PyUnicode_Check(args[1])) throw std::invalid_argument("expected an origin and a str");
  const auto depth = static_cast<int16_t>(std::min<uint64_t>(as_integer(args[2]), INT16_MAX));
  steps::mark_tag_end({as_integer(origin[0]), as_id(origin[1])}, PyUnicode_Type.tp_hash(args[1]), depth);
  Py_RETURN_NONE;
}

PyObject* mark_compile(PyObject*, Arguments) {
  steps::mark_compile();
  Py_RETURN_NONE;
}

PyObject* on_collection(PyObject*, Arguments args) {
  if (!PyUnicode_Check(args[0])) throw std::invalid_argument("expected a str");
  PyUnicode_CompareWithASCIIString(args[0], "start") == 0 ? steps::before_collection() : steps::after_collection();
  Py_RETURN_NONE;
}

PyObject* take_sample_request(PyObject*, Arguments) { return PyBool_FromLong(steps::take_sample_request()); }

PyObject* set_label_bytes(PyObject*, Arguments args) {
  steps::set_label_bytes(as_integer(args[0]));
  Py_RETURN_NONE;
}

PyObject* write_gpu_sample(PyObject*, Arguments args) {
  steps::write_gpu_sample(static_cast<int8_t>(as_integer(args[0])), as_integer(args[1]), args[2] == Py_True,
                          as_integer(args[3]));
  Py_RETURN_NONE;
}

PyObject* is_account_due(PyObject*, Arguments args) {
  return PyBool_FromLong(steps::is_account_due(as_integer(args[0])));
}

PyObject* account_for_host(PyObject*, Arguments args) {
  std::vector<pid_t> workers;
  for (PyObject* each : as_items(args[0])) workers.push_back(as_id(each));
  const uint64_t pinned_bytes = as_integer(args[1]);
  if (args[2] == Py_True) {
    without_gil([&] { steps::account_for_host(workers, pinned_bytes); });
  } else {
    steps::account_for_host_soon(std::move(workers), pinned_bytes);
  }
  Py_RETURN_NONE;
}

PyObject* charge_for_sample(PyObject*, Arguments args) {
  steps::charge_for_sample(as_integer(args[0]));
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    method<mark_step, 2>("mark_step"),
    method<mark_user_step, 0>("mark_user_step"),
    method<tag_origin, 0>("tag_origin"),
    method<mark_tag_end, 3>("mark_tag_end"),
    method<mark_compile, 0>("mark_compile"),
    method<on_collection, 2>("on_collection"),
    method<take_sample_request, 0>("take_sample_request"),
    method<set_label_bytes, 1>("set_label_bytes"),
    method<write_gpu_sample, 4>("write_gpu_sample"),
    method<is_account_due, 1>("is_account_due"),
    method<account_for_host, 3>("account_for_host"),
    method<charge_for_sample, 1>("charge_for_sample"),
    {},
};

}  // namespace inductor_mem::step_functions
