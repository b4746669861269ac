// What the interpreter holds and its API does not show without side effects: the variables of frames, the exceptions
// being handled, and the garbage collector's lists. On a Python whose frames cannot be read, all of them are empty.
//
// Locking: every function needs the GIL. None runs Python or makes an object, and all references are borrowed.
#pragma once

#include <functional>
#include <optional>
#include <vector>

struct _object;

namespace inductor_mem::interpreter {

struct Variable {
  _object *name, *value;
};

struct Scope {
  _object *function_name, *file;
  std::vector<Variable> variables;  // one that a nested function shares is given as its cell
};

// The frames of all threads, outermost first.
std::vector<Scope> running_scopes();
// That of a frame object, a generator or a coroutine. Nothing for any other object.
std::optional<Scope> scope_of(_object* object);

std::vector<_object*> handled_exceptions();

// Visits every object that the collector tracks. Returns false, having visited none, while a collection is under way.
bool for_each_tracked_object(const std::function<void(_object*)>& visit);

}  // namespace inductor_mem::interpreter
