// From Python's tensor objects to torch's. torch's own unpacking comes with headers that triple the build time.
#pragma once

#include <Python.h>
#include <c10/core/TensorImpl.h>

namespace inductor_mem::python {

// Set once it has been checked that a tensor object starts with its TensorImpl pointer.
inline PyTypeObject* tensor_type = nullptr;

inline const c10::TensorImpl* impl_of(PyObject* tensor) { return *reinterpret_cast<c10::TensorImpl**>(tensor + 1); }

// Null for any other object.
inline const c10::TensorImpl* as_tensor(PyObject* object) {
  return tensor_type != nullptr && PyObject_TypeCheck(object, tensor_type) ? impl_of(object) : nullptr;
}

// Visits the tensors among a call's own arguments, and in tuples among them. This needs no GIL, which is why it stays
// out of lists and other dicts: another thread might be changing those.
template <typename Visit>
void for_each_tensor_in(PyObject* args, PyObject* keywords, Visit visit) {
  const auto search = [&](const auto& search_further, PyObject* value, int depth) -> void {
    if (const c10::TensorImpl* tensor = as_tensor(value)) return visit(*tensor);
    if (!PyTuple_Check(value) || depth == 0) return;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); ++i) {
      search_further(search_further, PyTuple_GET_ITEM(value, i), depth - 1);
    }
  };
  if (args == nullptr) return;
  search(search, args, 4);
  PyObject* value;
  for (Py_ssize_t position = 0; PyDict_Next(keywords, &position, nullptr, &value);) search(search, value, 3);
}

}  // namespace inductor_mem::python
