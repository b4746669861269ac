#include "torch/steps.h"

#include <c10/core/GradMode.h>
#include <time.h>

#include <atomic>
#include <mutex>
#include <numeric>
#include <system_error>
#include <thread>

#include "core/host_account.h"
#include "core/resident_memory.h"
#include "core/sample_schedule.h"
#include "core/spin_lock.h"
#include "python/callers.h"
#include "torch/attribution.h"
#include "torch/process.h"
#include "torch/user_metadata.h"

namespace inductor_mem::steps {
namespace {

// In place of a device, a sample may name a part of the host's account. recording/schema.py has the same numbers.
enum HostPart : int16_t { kPinned = -2, kWorkers = -3, kShared = -4, kProcess = -5 };
constexpr uint64_t kUnknownBytes = UINT64_MAX;
constexpr uint64_t kAccountAllowanceNs = 1'000'000'000;  // more than for samples, since the job does not wait for it

// It is also held during a sample, so that other threads cannot finish a loop while one of them is still measuring it.
SpinLock marks_lock;
Lasting<SampleSchedule> the_schedule, account_schedule;
HostMeter host_meter;
Ledger::Position collection_start;
std::atomic<uint64_t> label_bytes = 0;
// The process in which an account of the host is being taken. A forked child does not have that thread.
std::atomic<pid_t> accounting_process = 0;
thread_local uint64_t marked_call = 0;
thread_local bool is_marked_call_bare = false;

uint32_t site_at(uint32_t place) {
  static const uint32_t role = label_ids().text("user_tensor");
  return place == 0 ? 0 : label_ids().site(place, 0, role);
}

// Time in which other threads and processes ran is no cost of a sample.
uint64_t thread_time_ns() {
  timespec spent;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &spent);
  return uint64_t{1'000'000'000} * spent.tv_sec + spent.tv_nsec;
}

void write_sample(int16_t subject, uint64_t bytes, uint64_t detail = 0, uint64_t identity = 0) {
  ledger().mark({.address = detail, .size = bytes, .stream = identity, .pool = subject, .action = Action::kSample});
}

// Writes the process's anonymous resident memory and shared memory, less the resident part of our CPU allocator's
// segments.
void sample_host() {
  uint64_t in_segments = 0;
  for (const Event& segment : ledger().segments_of(kCpuDevice)) {
    in_segments += resident_bytes_in(segment.address, segment.size);
  }
  if (const auto total = host_meter.held_bytes()) {
    write_sample(kCpuDevice, *total - std::min(*total, in_segments), label_bytes);
  }
}

// Needs the lock on marks.
void sample_if_due(uint64_t count, uint64_t now_ns) {
  if (!the_schedule.value.request_if_due(count, now_ns)) return;
  const uint64_t started_ns = thread_time_ns();
  sample_host();
  charge_for_sample(thread_time_ns() - started_ns);
  attribution::call_python_soon();
}

void write_mark(Event event, uint64_t series) {
  std::lock_guard lock(marks_lock);
  event.size = the_schedule.value.count(mix(mix(1, static_cast<uint8_t>(event.action)), series));
  sample_if_due(event.size, ledger().mark(event));
}

bool take_turn_to_account() { return accounting_process.exchange(getpid()) != getpid(); }

// Ends the turn.
void write_host_account(const std::vector<pid_t>& workers, uint64_t pinned_bytes) noexcept {
  const uint64_t started_ns = thread_time_ns();
  try {
    const uint64_t shared_bytes = host_account::shared_bytes(workers);
    const std::optional<host_account::Memory> own = host_account::memory_of(getpid());
    const uint64_t worker_bytes = host_account::worker_bytes(own, workers).value_or(kUnknownBytes);
    write_sample(kPinned, pinned_bytes);
    // The sum of their pids tells a reader when the workers have been replaced.
    write_sample(kWorkers, worker_bytes, workers.size(), std::accumulate(workers.begin(), workers.end(), uint64_t{0}));
    write_sample(kShared, shared_bytes);
    write_sample(kProcess, own ? own->anonymous : kUnknownBytes);
  } catch (const std::bad_alloc&) {
    // The host is out of memory, and the job's own next allocation will say so.
  }
  account_schedule.value.charge(thread_time_ns() - started_ns, EventClock().read());
  accounting_process = 0;
}

}  // namespace

void start_afresh() {
  the_schedule.value.start_afresh();
  account_schedule.value.start_afresh(kAccountAllowanceNs, /*shortest_pause_ns=*/0);
}

void after_fork_in_child() { marks_lock.unlock(); }

void after_optimizer_step(uint64_t optimizer) {
  if (!ledger().is_recording()) return;
  std::lock_guard lock(marks_lock);
  sample_if_due(the_schedule.value.count(mix(1, optimizer)), EventClock().read());
}

void mark_user_step() {
  if (!ledger().is_recording()) return;
  const stack_reader::Caller caller = stack_reader::innermost_caller();
  write_mark({.stream = caller.path, .label = {.site = site_at(caller.place)}, .action = Action::kUserStep}, 0);
}

void mark_call() {
  if (!ledger().is_recording()) return;
  const std::optional<stack_reader::OutermostCall> call = stack_reader::outermost_call(marked_call);
  if (!call) return;
  marked_call = call->id;
  is_marked_call_bare = call->is_bare_forward;
  // Training and evaluation often share their code, and then differ only in this.
  const uint64_t path = mix(call->caller.path, c10::GradMode::is_enabled());
  const UserMetadata* const metadata = user_metadata();
  write_mark(
      {.address = call->callee,
       .stream = path,
       .label = {.site = site_at(call->caller.place), .context = call->context, .tag = metadata ? metadata->id : 0},
       .action = call->is_model ? Action::kModelCall : Action::kFunctionCall},
      mix(path, call->callee));
}

void after_call() {
  if (is_marked_call_bare) marked_call = 0;
}

TagOrigin tag_origin() {
  if (!ledger().is_recording() || stack_reader::is_within_call()) return {};
  const stack_reader::Caller caller = stack_reader::innermost_caller();
  return {caller.path, site_at(caller.place)};
}

void mark_tag_end(TagOrigin origin, uint64_t text_hash, int16_t depth) {
  if (!ledger().is_recording()) return;
  write_mark({.address = text_hash,
              .stream = origin.path,
              .label = {.site = origin.site},
              .pool = depth,
              .action = Action::kTagEnd},
             origin.path);
}

void mark_compile() {
  if (ledger().is_recording()) ledger().mark({.action = Action::kCompiled});
}

void before_collection() { collection_start = ledger().is_recording() ? ledger().position() : Ledger::Position{}; }

void after_collection() {
  if (collection_start.time_ns == 0 || ledger().position().events == collection_start.events) return;
  ledger().mark({.address = collection_start.time_ns, .action = Action::kCollected});
}

bool take_sample_request() { return the_schedule.value.take_request(); }

void write_gpu_sample(int8_t device, uint64_t bytes, bool is_of_process, uint64_t context_bytes) {
  ledger().mark(
      {.address = context_bytes, .size = bytes, .stream = is_of_process, .pool = device, .action = Action::kSample});
}

void charge_for_sample(uint64_t nanoseconds) { the_schedule.value.charge(nanoseconds, EventClock().read()); }

void set_label_bytes(uint64_t bytes) { label_bytes = bytes; }

void account_for_host(const std::vector<pid_t>& workers, uint64_t pinned_bytes) {
  while (!take_turn_to_account()) usleep(200);
  write_host_account(workers, pinned_bytes);
}

bool is_account_due(uint64_t batch) { return account_schedule.value.request_if_due(batch, EventClock().read()); }

void account_for_host_soon(std::vector<pid_t> workers, uint64_t pinned_bytes) {
  if (!take_turn_to_account()) return;
  try {
    std::thread(write_host_account, std::move(workers), pinned_bytes).detach();
  } catch (const std::system_error&) {  // no thread is to be had
    accounting_process = 0;
  }
}

}  // namespace inductor_mem::steps
