// Appends events to events-000000.npy, events-000001.npy, ... through shared mappings, so that what was written
// outlives a killed process. Not thread-safe: the ledger calls it under its lock.
//
// Page faults would be most of an event's cost, so a short-lived helper thread takes those of the next chunk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <thread>

#include "core/event.h"

namespace inductor_mem {

class EventFile {
 public:
  static constexpr size_t kDefaultChunkEvents = 1 << 16;

  // Takes a descriptor, not a path, because the job may change directory or rename the folder.
  explicit EventFile(int folder_fd, size_t chunk_events = kDefaultChunkEvents);
  EventFile(const EventFile&) = delete;
  EventFile& operator=(const EventFile&) = delete;

  // Leaves the files as they are, which is what a forked child needs.
  ~EventFile();

  // After a failure every later event is dropped: a recording may end early, but has no gaps.
  void append(const Event& event);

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
  void switch_to_next_chunk();
  void close_chunk(Chunk& chunk) const;

  const size_t chunk_events_;
  const int folder_fd_;
  Chunk current_;
  std::optional<Chunk> next_;  // the helper's, while it runs
  std::thread helper_;
  size_t used_ = 0;
  unsigned chunks_ = 0;
  uint64_t written_ = 0;
  int error_ = 0;
};

}  // namespace inductor_mem
