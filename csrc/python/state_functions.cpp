// Claims on model state, and finding the job's objects, for Python.
#include <algorithm>

#include "python/all_threads.h"
#include "python/binding.h"
#include "python/tensor_objects.h"
#include "torch/attribution.h"
#include "torch/process.h"
#include "torch/tensors.h"

namespace inductor_mem::state_functions {

using python::as_tensor;
using Rank = Ledger::Rank;

PyObject* claim_state(PyObject*, Arguments args) {
  const c10::TensorImpl* tensor = as_tensor(args[0]);
  return PyBool_FromLong(tensor == nullptr ||
                         tensors::claim_whole(*tensor, {as_id(args[1]), Rank::kState, as_id(args[2])}));
}

PyObject* claim_gradient(PyObject*, Arguments args) {
  const c10::TensorImpl* tensor = as_tensor(args[0]);
  return PyBool_FromLong(tensor == nullptr || tensors::claim_whole(*tensor, {as_id(args[1]), Rank::kGradient}));
}

PyObject* claim_shared_storage(PyObject*, Arguments args) {
  const c10::TensorImpl* tensor = as_tensor(args[0]);
  if (tensor != nullptr) tensors::claim(*tensor, {as_id(args[1]), args[2] == Py_True ? Rank::kGradient : Rank::kState});
  Py_RETURN_NONE;
}

template <typename Predicate>
PyObject* tensors_where(PyObject* items, Predicate predicate) {
  Owned found(checked(PyList_New(0)));
  for (PyObject* item : as_items(items)) {
    const c10::TensorImpl* tensor = as_tensor(item);
    if (tensor != nullptr && predicate(*tensor)) append_new(found.get(), Py_NewRef(item));
  }
  return found.release();
}

PyObject* claim_gradients_of(PyObject*, Arguments args) {
  return tensors_where(args[0],
                       [](const c10::TensorImpl& parameter) { return !tensors::claim_gradient_of(parameter); });
}

PyObject* passes_with_claimed_gradients(PyObject*, Arguments) {
  return PyLong_FromUnsignedLong(attribution::passes_with_claimed_gradients());
}

PyObject* unclaimed(PyObject*, Arguments args) {
  return tensors_where(args[0], [](const c10::TensorImpl& tensor) {
    if (tensors::storage_address(tensor) == 0 || !tensors::is_tracked(tensor)) return false;
    const auto block = ledger().find(tensors::storage_address(tensor));
    return !block || (block->origin.is_eager && block->claim.rank != Rank::kState);
  });
}

PyObject* end_step(PyObject*, Arguments) {
  return PyBool_FromLong(attribution::end_step() || ledger().has_freed_state());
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

PyObject* storage_address(PyObject*, Arguments args) {
  const c10::TensorImpl* tensor = as_tensor(args[0]);
  return PyLong_FromUnsignedLong(tensor == nullptr ? 0 : tensors::storage_address(*tensor));
}

// Filtering in Python would let other threads run while the list holds their half-built tuples, which crashes them.
PyObject* instances_of(PyObject*, Arguments args) {
  const Arguments types = as_items(args[1]);
  PyObject* found = checked(PyList_New(0));
  PyObject* everything = checked(PyObject_CallNoArgs(args[0]));
  const auto take = [&](PyObject* object) {
    const auto is_instance = [&](PyObject* type) {
      return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type));
    };
    if (std::any_of(types.begin(), types.end(), is_instance)) append_new(found, Py_NewRef(object));
  };
  std::ranges::for_each(as_items(everything), take);
  std::ranges::for_each(stack_reader::frozen_objects(), take);
  Py_DECREF(everything);
  return found;
}

PyMethodDef methods[] = {
    method<claim_state, 3>("claim_state"),
    method<claim_gradient, 2>("claim_gradient"),
    method<claim_shared_storage, 3>("claim_shared_storage"),
    method<claim_gradients_of, 1>("claim_gradients_of"),
    method<passes_with_claimed_gradients, 0>("passes_with_claimed_gradients"),
    method<unclaimed, 1>("unclaimed"),
    method<end_step, 0>("end_step"),
    method<adopt, 1>("adopt"),
    method<storage_address, 1>("storage_address"),
    method<instances_of, 2>("instances_of"),
    {},
};

}  // namespace inductor_mem::state_functions
