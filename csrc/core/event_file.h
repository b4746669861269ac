// Appends events to events-000000.npy, events-000001.npy, ... through shared mappings, so that what was written
// outlives a killed process. Not thread-safe: the ledger calls it under its lock.
//
// Page faults would be most of an event's cost, so a short-lived helper thread takes those of the next chunk. It
// also writes state files, and deletes what is past the cap.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "core/event.h"
#include "core/retention.h"

namespace inductor_mem {

class EventFile {
 public:
  static constexpr size_t kDefaultChunkEvents = 1 << 16;

  // Takes a descriptor, not a path, because the job may change directory or rename the folder.
  EventFile(int folder_fd, uint64_t most_bytes, size_t chunk_events = kDefaultChunkEvents);
  EventFile(const EventFile&) = delete;
  EventFile& operator=(const EventFile&) = delete;

  // Leaves the files as they are, which is what a forked child needs.
  ~EventFile();

  // After a failure every later event is dropped: a recording may end early, but loses none unnoticed.
  void append(const Event& event);

  // Whether the chunk is full, and the next should start a part. `state` is then what its events have led to.
  bool wants_state() const { return used_ == chunk_events_ && retention_.wants_new_part(); }
  void start_part(std::vector<Event> state);

  // Cuts the last chunk down to the rows that were written.
  void finish();

  // A forked child would inherit the helper's handle, but not the thread.
  void wait_for_helper();

  uint64_t written() const { return written_; }
  int error() const { return error_; }  // an errno value, or 0

 private:
  struct Chunk {
    int fd = -1;
    char* mapping = nullptr;
    int error = 0;
  };

  Chunk prepare_chunk() const;
  void start_helper();
  int write_state(unsigned chunk, const std::vector<Event>& state) const;
  void remove(const Retention::Part& part) const;
  void switch_to_next_chunk();
  void close_chunk(Chunk& chunk) const;

  const size_t chunk_events_;
  const int folder_fd_;
  Retention retention_;
  std::optional<std::vector<Event>> unwritten_state_;
  Chunk current_;
  std::optional<Chunk> next_;  // the helper's, while it runs
  std::thread helper_;
  size_t used_ = 0;
  unsigned chunks_ = 0;
  uint64_t written_ = 0;
  int error_ = 0;
};

}  // namespace inductor_mem
