// Lists the interpreter's threads. It needs the internal headers that frames.h includes.
//
// The GIL is not enough for this. A native thread joins the list before it has the GIL, and is on it before its state
// is filled in. So the list is copied under its own lock. A thread needs the GIL to leave, so the copy stays valid.
#pragma once

#include "python/frames.h"
// Python.h asks to come first.
#include <internal/pycore_runtime.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

namespace inductor_mem::python {

#if PY_VERSION_HEX < 0x030D0000
inline bool try_lock_threads() { return PyThread_acquire_lock(_PyRuntime.interpreters.mutex, NOWAIT_LOCK) != 0; }
inline void unlock_threads() { PyThread_release_lock(_PyRuntime.interpreters.mutex); }
#else
// PyMutex_Lock would give up the GIL while it waits.
inline bool try_lock_threads() {
  return (std::atomic_ref(_PyRuntime.interpreters.mutex._bits).fetch_or(_Py_LOCKED) & _Py_LOCKED) == 0;
}
inline void unlock_threads() { PyMutex_Unlock(&_PyRuntime.interpreters.mutex); }
#endif

// Returns false if the lock stays taken, as it does for a finalizer that runs in sys._current_frames().
inline bool lock_threads() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (!try_lock_threads()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// Our helper thread may be joining the list just as the job forks. The child then inherits a taken lock, and early
// releases of Python 3.10 and 3.11 wait for it forever (CPython's gh-112275). From 3.13, a fork takes the lock itself.
inline void lock_threads_during_forks() {
#if PY_VERSION_HEX < 0x030D0000
  static thread_local bool is_locked = false;
  const auto unlock = [] {
    if (is_locked) unlock_threads();
  };
  pthread_atfork([] { is_locked = Py_IsInitialized() && lock_threads(); }, unlock, unlock);
#endif
}

// Needs the GIL. Returns none if the lock stays taken.
inline std::vector<PyThreadState*> all_threads() {
  if (!lock_threads()) return {};
  struct Unlock {
    ~Unlock() { unlock_threads(); }
  } unlock;
  std::vector<PyThreadState*> threads;
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  for (; thread != nullptr; thread = PyThreadState_Next(thread)) threads.push_back(thread);
  return threads;
}

}  // namespace inductor_mem::python
