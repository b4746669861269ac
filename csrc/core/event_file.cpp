#include "core/event_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>

namespace inductor_mem {
namespace {

static_assert(std::endian::native == std::endian::little, "the header below declares little-endian fields");

constexpr size_t kNpyHeaderBytes = 320;
constexpr const char* kUnfinishedChunk = "events.tmp";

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

EventFile::EventFile(int folder_fd, size_t chunk_events)
    : chunk_events_(chunk_events), folder_fd_(fcntl(folder_fd, F_DUPFD_CLOEXEC, 0)) {
  if (folder_fd_ < 0 || !open_next_chunk()) error_ = errno;
}

EventFile::~EventFile() {
  close_chunk();
  if (folder_fd_ >= 0) close(folder_fd_);
}

void EventFile::append(const Event& event) {
  if (mapping_ == nullptr) return;
  if (used_ == chunk_events_ && !open_next_chunk()) {
    error_ = errno;
    return;
  }
  Event* row = reinterpret_cast<Event*>(mapping_ + chunk_bytes(used_));
  // The action goes in last: a row that has one is whole, whenever the process dies.
  std::memcpy(static_cast<void*>(row), &event, offsetof(Event, action));
  std::atomic_ref(row->action).store(event.action, std::memory_order_release);
  __builtin_prefetch(row + 4, /*for writing=*/1);
  ++used_;
  ++written_;
}

void EventFile::finish() {
  if (mapping_ == nullptr) return;
  write_npy_header(mapping_, used_);
  // Failing to give back the spare rows loses nothing.
  [[maybe_unused]] const int ignored = ftruncate(chunk_fd_, chunk_bytes(used_));
  close_chunk();
}

bool EventFile::open_next_chunk() {
  close_chunk();
  const size_t bytes = chunk_bytes(chunk_events_);
  const auto fail = [&](int cause) {
    close_chunk();
    unlinkat(folder_fd_, kUnfinishedChunk, 0);
    errno = cause;
    return false;
  };

  chunk_fd_ = openat(folder_fd_, kUnfinishedChunk, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (chunk_fd_ < 0) return false;
  // Writing to a sparse mapping on a full disk raises SIGBUS, so the space is reserved first.
  int status;
  do {
    status = posix_fallocate(chunk_fd_, 0, bytes);
  } while (status == EINTR);
  if (status != 0) return fail(status);
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, chunk_fd_, 0);
  if (mapping == MAP_FAILED) return fail(errno);
  mapping_ = static_cast<char*>(mapping);
  write_npy_header(mapping_, chunk_events_);

  char name[32];
  std::snprintf(name, sizeof name, "events-%06u.npy", next_chunk_++);
  if (renameat(folder_fd_, kUnfinishedChunk, folder_fd_, name) != 0) return fail(errno);
  used_ = 0;
  return true;
}

void EventFile::close_chunk() {
  if (mapping_ != nullptr) munmap(mapping_, chunk_bytes(chunk_events_));
  if (chunk_fd_ >= 0) close(chunk_fd_);
  mapping_ = nullptr;
  chunk_fd_ = -1;
}

}  // namespace inductor_mem
