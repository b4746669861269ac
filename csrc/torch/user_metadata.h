// The user's metadata for the calling thread. It lives in the state that PyTorch copies from the caller of
// backward() to autograd's threads, and to no others.
#pragma once

#include <cstdint>
#include <string>

#include "core/event.h"

namespace inductor_mem {

struct UserMetadata {
  uint32_t id;
  std::string text;
};

// An id of 0 clears it.
void set_user_metadata(UserMetadata metadata);

// Null when there is none. Valid until this thread next sets it. Needs no GIL.
const UserMetadata* user_metadata();

// The thread's tag, and where it is in compiled code. Not for a free, which may come when the thread's state is gone.
Label compiled_label();

}  // namespace inductor_mem
