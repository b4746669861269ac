// An object that is made when the library is loaded, and never destroyed: tensors are still being freed while static
// destructors run. Unlike a function's static, it is reached without a check or a pointer.
#pragma once

namespace inductor_mem {

template <typename Value>
union Lasting {
  Lasting() : value() {}
  ~Lasting() {}

  Value value;
};

}  // namespace inductor_mem
