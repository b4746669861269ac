#include "core/event_file.h"

#include <utility>

namespace inductor_mem {

EventFile::EventFile(int folder_fd, uint64_t most_bytes, size_t chunk_events)
    : chunk_events_(chunk_events),
      supply_(folder_fd, chunk_events),
      retention_(most_bytes, ChunkFiles::file_bytes(chunk_events)) {
  retention_.add_chunk();
}

void EventFile::append_existing(const std::vector<Event>& events) {
  most_waiting_ += events.size();
  for (const Event& event : events) append(event);
}

void EventFile::append(const Event& event) {
  if (rows_.empty()) [[unlikely]] {
    if (error() != 0) return;
    rows_ = supply_.take_rows_or_keep(event, most_waiting_);
  }
  if (!rows_.empty()) [[likely]] {
    write_row(rows_.front(), event);
    __builtin_prefetch(rows_.data() + 4, /*for writing=*/1);
    rows_ = rows_.subspan(1);
  }
  ++appended_;

  if (used_ == chunk_events_) [[unlikely]] {
    retention_.add_chunk();
    used_ = 0;
  }
  retention_.count(event);
  if (++used_ == chunk_events_ / 2 && error() == 0) [[unlikely]]
    supply_.order({std::exchange(unwritten_state_, std::nullopt), retention_.take_surplus()});
}

void EventFile::start_part(std::vector<Event> state) {
  retention_.start_part(ChunkFiles::file_bytes(state.size()));
  unwritten_state_ = std::move(state);
}

}  // namespace inductor_mem
