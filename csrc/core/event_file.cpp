#include "core/event_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <string>
#include <system_error>
#include <utility>

namespace inductor_mem {
namespace {

static_assert(std::endian::native == std::endian::little, "the header below declares little-endian fields");

constexpr size_t kNpyHeaderBytes = 320;
constexpr const char* kUnfinishedChunk = "events.tmp";
constexpr const char* kUnfinishedState = "state.tmp";

std::string file_name(const char* kind, unsigned chunk) {
  char name[32];
  std::snprintf(name, sizeof name, "%s-%06u.npy", kind, chunk);
  return name;
}

// Returns an errno value, or 0.
int write_all(int fd, const void* data, size_t size) {
  for (const char* next = static_cast<const char*>(data); size != 0;) {
    const ssize_t done = write(fd, next, size);
    if (done < 0 && errno != EINTR) return errno;
    next += std::max<ssize_t>(done, 0);
    size -= std::max<ssize_t>(done, 0);
  }
  return 0;
}

size_t chunk_bytes(size_t events) { return kNpyHeaderBytes + events * sizeof(Event); }

// NPY 1.0: magic, version, the length of the rest, then a dict literal padded with spaces.
void write_npy_header(char* out, size_t events) {
  char header[kNpyHeaderBytes];
  std::memset(header, ' ', sizeof header);
  std::memcpy(header, "\x93NUMPY\x01\x00", 8);
  const uint16_t length = kNpyHeaderBytes - 10;
  std::memcpy(header + 8, &length, 2);
  const int end = std::snprintf(header + 10, length,
                                "{'descr': [('time_ns', '<u8'), ('address', '<u8'), ('size', '<u8'), "
                                "('stream', '<u8'), ('site', '<u4'), ('context', '<u4'), ('tag', '<u4'), "
                                "('pool', '<i2'), ('device', '|i1'), ('action', '|u1')], "
                                "'fortran_order': False, 'shape': (%10zu,)}",
                                events);
  header[10 + end] = ' ';
  header[kNpyHeaderBytes - 1] = '\n';
  std::memcpy(out, header, sizeof header);
}

}  // namespace

EventFile::EventFile(int folder_fd, uint64_t most_bytes, size_t chunk_events)
    : chunk_events_(chunk_events),
      folder_fd_(fcntl(folder_fd, F_DUPFD_CLOEXEC, 0)),
      retention_(most_bytes, chunk_bytes(chunk_events)) {
  if (folder_fd_ < 0) {
    error_ = errno;
  } else {
    switch_to_next_chunk();
  }
}

EventFile::~EventFile() {
  wait_for_helper();
  close_chunk(current_);
  if (next_) close_chunk(*next_);
  if (folder_fd_ >= 0) close(folder_fd_);
}

void EventFile::append(const Event& event) {
  if (used_ == chunk_events_) [[unlikely]]
    switch_to_next_chunk();
  if (current_.mapping == nullptr) return;
  Event* row = reinterpret_cast<Event*>(current_.mapping + chunk_bytes(used_));
  // The action goes in last: a row that has one is whole, whenever the process dies.
  std::memcpy(static_cast<void*>(row), &event, offsetof(Event, action));
  std::atomic_ref(row->action).store(event.action, std::memory_order_release);
  __builtin_prefetch(row + 4, /*for writing=*/1);
  retention_.count(event);
  ++written_;
  if (++used_ == chunk_events_ / 2) [[unlikely]]
    start_helper();
}

void EventFile::start_part(std::vector<Event> state) {
  wait_for_helper();
  retention_.start_part(chunk_bytes(state.size()));
  unwritten_state_ = std::move(state);
  switch_to_next_chunk();
}

void EventFile::finish() {
  wait_for_helper();
  unlinkat(folder_fd_, kUnfinishedChunk, 0);
  if (current_.mapping == nullptr) return;
  write_npy_header(current_.mapping, used_);
  // Failing to give back the spare rows loses nothing.
  [[maybe_unused]] const int ignored = ftruncate(current_.fd, chunk_bytes(used_));
  close_chunk(current_);
}

void EventFile::wait_for_helper() {
  if (helper_.joinable()) helper_.join();
}

void EventFile::start_helper() {
  const auto work = [this, surplus = retention_.take_surplus()] {
    const auto state = std::exchange(unwritten_state_, std::nullopt);
    if (const int error = state ? write_state(chunks_ - 1, *state) : 0) {
      next_ = Chunk{.error = error};
      return;
    }
    for (const Retention::Part& part : surplus) remove(part);
    next_ = prepare_chunk();
  };
  try {
    helper_ = std::thread(work);
  } catch (const std::system_error&) {  // no thread is to be had
    work();
  }
}

int EventFile::write_state(unsigned chunk, const std::vector<Event>& state) const {
  const int fd = openat(folder_fd_, kUnfinishedState, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (fd < 0) return errno;
  char header[kNpyHeaderBytes];
  write_npy_header(header, state.size());
  int error = write_all(fd, header, sizeof header);
  if (error == 0) error = write_all(fd, state.data(), state.size() * sizeof(Event));
  if (close(fd) != 0 && error == 0) error = errno;
  if (error == 0 && renameat(folder_fd_, kUnfinishedState, folder_fd_, file_name("state", chunk).c_str()) != 0)
    error = errno;
  if (error != 0) unlinkat(folder_fd_, kUnfinishedState, 0);
  return error;
}

// From its end, so that what is left of it can be read whenever the process dies.
void EventFile::remove(const Retention::Part& part) const {
  for (unsigned chunk = part.first_chunk + part.chunks; chunk-- > part.first_chunk;) {
    unlinkat(folder_fd_, file_name("events", chunk).c_str(), 0);
  }
  unlinkat(folder_fd_, file_name("state", part.first_chunk).c_str(), 0);
}

EventFile::Chunk EventFile::prepare_chunk() const {
  const size_t bytes = chunk_bytes(chunk_events_);
  Chunk chunk{openat(folder_fd_, kUnfinishedChunk, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)};
  if (chunk.fd < 0) return {.error = errno};
  // Writing to a sparse mapping on a full disk raises SIGBUS, so the space is reserved first.
  do {
    chunk.error = posix_fallocate(chunk.fd, 0, bytes);
  } while (chunk.error == EINTR);
  if (chunk.error != 0) return chunk;
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, chunk.fd, 0);
  if (mapping == MAP_FAILED) return {chunk.fd, nullptr, errno};

  chunk.mapping = static_cast<char*>(mapping);
  for (size_t offset = 0; offset < bytes; offset += 4096) static_cast<volatile char*>(mapping)[offset] = 0;
  write_npy_header(chunk.mapping, chunk_events_);
  return chunk;
}

// A chunk gets its name only once it is a valid file.
void EventFile::switch_to_next_chunk() {
  wait_for_helper();
  close_chunk(current_);
  current_ = next_ ? *next_ : prepare_chunk();
  next_.reset();
  used_ = 0;

  retention_.add_chunk();
  const std::string name = file_name("events", chunks_++);
  error_ = current_.error;
  if (error_ == 0 && renameat(folder_fd_, kUnfinishedChunk, folder_fd_, name.c_str()) != 0) error_ = errno;
  if (error_ != 0) {
    close_chunk(current_);
    unlinkat(folder_fd_, kUnfinishedChunk, 0);
  }
}

void EventFile::close_chunk(Chunk& chunk) const {
  if (chunk.mapping != nullptr) munmap(chunk.mapping, chunk_bytes(chunk_events_));
  if (chunk.fd >= 0) close(chunk.fd);
  chunk = {};
}

}  // namespace inductor_mem
