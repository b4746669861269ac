// Keeps an event file supplied with empty rows, so that whoever appends never waits for the folder.
//
// A helper thread does all the work on files. It lives only while there is some, so that a job which forks or counts
// its threads rarely meets it. When it falls behind, events wait on the heap, and it writes them once it has rows.
//
// Locking: the supply's own lock is never held during work on a file. So all methods but the constructor, the
// destructor and `finish` may be called under the ledger's lock.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "core/chunk_files.h"

namespace inductor_mem {

// The action goes in last, so that a row which has one is whole, whenever the process dies.
inline void write_row(Event& row, const Event& event) {
  std::memcpy(static_cast<void*>(&row), &event, offsetof(Event, action));
  std::atomic_ref(row.action).store(event.action, std::memory_order_release);
}

class ChunkSupply {
 public:
  // A request for one more chunk, with what has to be done before it is made.
  struct Order {
    std::optional<std::vector<Event>> state;  // for the latest chunk, if that starts a part
    std::vector<Retention::Part> surplus;
  };

  // Makes the first chunk on the calling thread.
  ChunkSupply(int folder_fd, size_t chunk_events);
  ~ChunkSupply();

  // Call this once for each chunk, after an event has been given to that chunk.
  void order(Order order);

  // Returns the rows from `event`'s own on, for the caller to fill. If there are none yet, it keeps the event for the
  // helper to write, or drops it and sets `error()` if `most_waiting` are waiting already.
  std::span<Event> take_rows_or_keep(const Event& event, size_t most_waiting);

  // Writes the events that still wait, and trims the files. Takes how many were appended, and returns how many the
  // files hold.
  uint64_t finish(uint64_t appended);

  // The errno value for which events were dropped, or 0. ENOBUFS means that the folder was too slow.
  int error() const { return error_.load(std::memory_order_relaxed); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void start_helper();
  void work(Lock& lock);
  void write_some_waiting(Lock& lock);
  int carry_out(Order order);
  void drop_waiting();

  ChunkFiles files_;  // belongs to the helper while that runs
  std::atomic<int> error_ = 0;

  std::mutex mutex_;
  std::condition_variable helper_ended_;
  std::deque<Order> orders_;
  std::deque<std::span<Event>> empty_rows_;
  std::deque<Event> waiting_;
  uint64_t dropped_ = 0;
  int order_error_ = 0;  // becomes `error_` only when the rows run out, since the recording may end before that
  bool helper_is_running_ = false;
  bool helper_is_writing_rows_ = false;
};

}  // namespace inductor_mem
