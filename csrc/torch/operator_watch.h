// Notices when the calling thread runs an operator that computes on one kind of device.
//
// It uses a thread-local RecordFunction callback, as the profiler does. Unlike a dispatch mode, that is invisible to
// Dynamo's guards, and it sees operators that work in place and so allocate nothing.
#pragma once

namespace inductor_mem::operator_watch {

// Called after an operator that made or overwrote a tensor on the device. Returning true ends the watch.
using Listener = bool (*)() noexcept;

// Views, reads of a value by the host, and the operators of a backward pass do not count.
void start(int device_type, Listener listener);
void stop();

}  // namespace inductor_mem::operator_watch
