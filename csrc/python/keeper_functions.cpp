// The search for what keeps blocks alive, for Python.
#include "python/binding.h"
// Python.h asks to come first.
#include <cstring>

#include "python/keeper_paths.h"
#include "python/keeper_search.h"
#include "python/stack_reader.h"
#include "torch/process.h"

namespace inductor_mem::keeper_functions {

// A collection would free objects under the search, and hide the garbage that it looks for.
class CollectorPause {
 public:
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  const bool was_enabled_ = PyGC_Disable();
};

PyTypeObject* as_type(PyObject* object) {
  if (!PyType_Check(object)) throw std::invalid_argument("expected a class");
  return reinterpret_cast<PyTypeObject*>(object);
}

PyObject* find_keepers(PyObject*, Arguments args) {
  using namespace keeper_search;
  if (!stack_reader::is_started()) Py_RETURN_NONE;
  const std::string rows = as_text(args[0]);
  std::vector<Block> blocks(rows.size() / sizeof(Block));
  std::memcpy(blocks.data(), rows.data(), blocks.size() * sizeof(Block));

  const CollectorPause pause;
  const Result result =
      search({blocks, as_integer(args[1]), as_integer(args[2]), as_type(args[3]), as_type(args[4]), as_type(args[5])});
  const uint64_t ended_ns = ledger().position().time_ns;
  Paths paths(result, as_type(args[6]));
  std::vector<int64_t> findings;
  for (const Finding& each : result.findings) {
    findings.push_back(each.vertex == kNoVertex ? -1 : paths.path_to(each.vertex));
    findings.push_back(each.view_bytes ? static_cast<int64_t>(*each.view_bytes) : -1);
  }
  const Owned hops(list_of(paths.hops(), [](const Hop& hop) {
    return Py_BuildValue("isssN", hop.parent, hop.kind.c_str(), hop.name.c_str(), hop.scope.c_str(),
                         PyBool_FromLong(hop.is_on_model));
  }));
  const Owned packed(checked(
      PyBytes_FromStringAndSize(reinterpret_cast<const char*>(findings.data()), findings.size() * sizeof(int64_t))));
  return Py_BuildValue("OOkkN", hops.get(), packed.get(), ended_ns, result.deep_ns,
                       PyBool_FromLong(result.is_exhaustive));
}

PyMethodDef methods[] = {
    method<find_keepers, 7>("find_keepers"),
    {},
};

}  // namespace inductor_mem::keeper_functions
