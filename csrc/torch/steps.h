// Writes the marks from which a reader tells a job's steps, and decides when memory is sampled.
//
// A mark says only that something happened: a call of step(), the end of a tag, or the start of an outermost call of a
// model or a compiled function. Marks with the same origin form a series. Which series is a loop of steps is decided
// when the recording is read.
//
// A sample measures memory that torch's allocators know nothing of. That takes system calls, so a series asks for one
// at each of its first marks and then ever more rarely. The host is sampled on the spot. Python samples the GPUs a
// moment later, since CUDA may not be called under an allocator's lock.
//
// Locking: all may be called under an allocator's lock. Without an open recording they do nothing.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace inductor_mem::steps {

// Makes every series count from 1 again, so that a new recording is sampled as densely as the first.
void start_afresh();
void after_fork_in_child();

void after_optimizer_step(uint64_t optimizer);
void mark_user_step();

// Marks the outermost call that this thread is in, unless it has been marked. Several graphs and eager modules may run
// within one call, and each of them comes here.
void mark_call();
// The thread is outside any eager call. A bare forward() has no identity, so only this tells one from the next.
void after_call();

// Where a tag's scope is being entered. The path is 0 within a model or a compiled function: such a tag is no step.
struct TagOrigin {
  uint64_t path = 0;
  uint32_t site = 0;
};
TagOrigin tag_origin();
void mark_tag_end(TagOrigin origin, uint64_t text_hash, int16_t depth);

// Dynamo has finished with a frame.
void mark_compile();
// Around a run of Python's garbage collector, which is marked if anything happened in it. These need the GIL.
void before_collection();
void after_collection();

// Returns true once after each sample of the host, to have Python take its part.
bool take_sample_request();
// `bytes` are those of this process alone, or else of the whole card. `context_bytes` is 0 if it is not known.
void write_gpu_sample(int8_t device, uint64_t bytes, bool is_of_process, uint64_t context_bytes);
// Samples are put off for as long as they have taken more than their share of the job's time.
void charge_for_sample(uint64_t nanoseconds);

// Each sample of the host says that about this much of it is our own labels.
void set_label_bytes(uint64_t bytes);

// Writes what this process and these workers of data loaders hold on the host. It is slow, and may not be called under
// an allocator's lock.
void account_for_host(const std::vector<pid_t>& workers, uint64_t pinned_bytes);
// Whether to take an account at this batch of a loader, counted from 1. Needs the GIL.
bool is_account_due(uint64_t batch);
// The same as account_for_host on a thread of its own, unless one is still at work.
void account_for_host_soon(std::vector<pid_t> workers, uint64_t pinned_bytes);

}  // namespace inductor_mem::steps
