// Makes, trims and deletes the files that hold a recording's events: events-000000.npy, state-000001.npy and so on.
//
// Locking: any method may wait for a slow folder, so none is called with a lock held. Not thread-safe.
#pragma once

#include <span>

#include "core/event.h"
#include "core/recording_folder.h"
#include "core/retention.h"

namespace inductor_mem {

class ChunkFiles {
 public:
  static constexpr size_t kHeaderBytes = 320;
  static constexpr size_t file_bytes(size_t events) { return kHeaderBytes + events * sizeof(Event); }

  ChunkFiles(int folder_fd, size_t chunk_events) : folder_(folder_fd), chunk_events_(chunk_events) {}
  ~ChunkFiles();

  // Adds an empty chunk, and unmaps the one two before it, which must be full. Returns an errno value, or 0.
  int add_chunk();
  std::span<Event> latest_rows() const;

  // Writes what was alive at the start of the latest chunk. Returns an errno value, or 0.
  int write_state(std::span<const Event> state);
  void remove(const Retention::Part& part);

  // Cuts off the rows after the recording's first `events`, and deletes the latest chunk if it stayed empty.
  void trim(uint64_t events);

 private:
  int map_new_file(const std::string& name, char*& mapping);
  int write_new_file(const std::string& name, std::span<const Event> events);
  void unmap(char*& mapping) const;

  RecordingFolder folder_;
  const size_t chunk_events_;
  unsigned chunks_ = 0;
  char* previous_ = nullptr;
  char* latest_ = nullptr;
};

}  // namespace inductor_mem
