// Appends events to events-000000.npy, events-000001.npy, ... through shared mappings, so that what was written
// outlives a killed process. It orders the next chunk from a ChunkSupply when the current one is half full.
//
// Locking: not thread-safe; the ledger calls it under its lock. Only the constructor, the destructor and `finish` wait
// for the folder, and the ledger calls those without the lock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/chunk_supply.h"
#include "core/event.h"
#include "core/retention.h"

namespace inductor_mem {

class EventFile {
 public:
  static constexpr size_t kDefaultChunkEvents = 1 << 16;
  // How many events may wait on the heap for a slow folder. They take 48 MiB.
  static constexpr size_t kMostWaiting = 1 << 20;

  EventFile(int folder_fd, uint64_t most_bytes, size_t chunk_events = kDefaultChunkEvents);

  // Appends what was alive before the recording. It comes all at once, so it does not count against kMostWaiting.
  void append_existing(const std::vector<Event>& events);

  // After a failure every later event is dropped: a recording may end early, but loses none unnoticed.
  void append(const Event& event);

  // Whether the chunk is full, and the next should start a part. `state` is then what its events have led to.
  bool wants_state() const { return used_ == chunk_events_ && retention_.wants_new_part(); }
  void start_part(std::vector<Event> state);

  // Waits until every event is in a file, and cuts the last chunk down to the rows that were written.
  void finish() { appended_ = supply_.finish(appended_); }

  // Until `finish`, this includes events that are still waiting for their chunk.
  uint64_t written() const { return appended_; }
  int error() const { return supply_.error(); }  // an errno value, or 0

 private:
  // What each event needs comes first, to share a cache line.
  const size_t chunk_events_;
  std::span<Event> rows_;  // the empty ones that we may fill
  size_t used_ = 0;        // events given to the current chunk
  uint64_t appended_ = 0;
  size_t most_waiting_ = kMostWaiting;
  ChunkSupply supply_;
  Retention retention_;
  std::optional<std::vector<Event>> unwritten_state_;
};

}  // namespace inductor_mem
