#include "core/chunk_files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>

namespace inductor_mem {
namespace {

static_assert(std::endian::native == std::endian::little, "the header below declares little-endian fields");

// A file gets its real name only once it is valid, so that a reader never meets half of one.
constexpr const char* kUnfinishedChunk = "events.tmp";
constexpr const char* kUnfinishedState = "state.tmp";

std::string file_name(const char* kind, unsigned chunk) {
  char name[32];
  std::snprintf(name, sizeof name, "%s-%06u.npy", kind, chunk);
  return name;
}

// Runs `attempt` again if it failed because the job closed our descriptors in the middle of it.
template <typename Attempt>
int retry_if_closed(Attempt attempt) {
  int error = EBADF;
  for (int attempts = 0; error == EBADF && attempts < 100; ++attempts) error = attempt();
  return error;
}

// Returns an errno value, or 0.
int write_all(const Descriptor& file, const void* data, size_t size) {
  for (const char* next = static_cast<const char*>(data); size != 0;) {
    const ssize_t done = write(file.get(), next, size);
    if (done < 0 && errno != EINTR) return errno;
    next += std::max<ssize_t>(done, 0);
    size -= std::max<ssize_t>(done, 0);
  }
  return 0;
}

// NPY 1.0: magic, version, the length of the rest, then a dict literal padded with spaces.
void write_npy_header(char* out, size_t events) {
  char header[ChunkFiles::kHeaderBytes];
  std::memset(header, ' ', sizeof header);
  std::memcpy(header, "\x93NUMPY\x01\x00", 8);
  const uint16_t length = ChunkFiles::kHeaderBytes - 10;
  std::memcpy(header + 8, &length, 2);
  const int end = std::snprintf(header + 10, length,
                                "{'descr': [('time_ns', '<u8'), ('address', '<u8'), ('size', '<u8'), "
                                "('stream', '<u8'), ('site', '<u4'), ('context', '<u4'), ('tag', '<u4'), "
                                "('pool', '<i2'), ('device', '|i1'), ('action', '|u1')], "
                                "'fortran_order': False, 'shape': (%10zu,)}",
                                events);
  header[10 + end] = ' ';
  header[ChunkFiles::kHeaderBytes - 1] = '\n';
  std::memcpy(out, header, sizeof header);
}

}  // namespace

ChunkFiles::~ChunkFiles() {
  unmap(previous_);
  unmap(latest_);
}

int ChunkFiles::add_chunk() {
  unmap(previous_);
  char* mapping = nullptr;
  int error = retry_if_closed([&] { return map_new_file(kUnfinishedChunk, mapping); });
  if (error == 0)
    error = retry_if_closed([&] { return folder_.rename(kUnfinishedChunk, file_name("events", chunks_)); });
  if (error != 0) {
    unmap(mapping);
    folder_.remove(kUnfinishedChunk);
    return error;
  }
  previous_ = std::exchange(latest_, mapping);
  ++chunks_;
  return 0;
}

std::span<Event> ChunkFiles::latest_rows() const {
  return {reinterpret_cast<Event*>(latest_ + kHeaderBytes), chunk_events_};
}

int ChunkFiles::write_state(std::span<const Event> state) {
  int error = retry_if_closed([&] { return write_new_file(kUnfinishedState, state); });
  if (error == 0)
    error = retry_if_closed([&] { return folder_.rename(kUnfinishedState, file_name("state", chunks_ - 1)); });
  if (error != 0) folder_.remove(kUnfinishedState);
  return error;
}

// A part is deleted from its end, so that what is left of it can be read whenever the process dies.
void ChunkFiles::remove(const Retention::Part& part) {
  for (unsigned chunk = part.first_chunk + part.chunks; chunk-- > part.first_chunk;) {
    retry_if_closed([&] { return folder_.remove(file_name("events", chunk)); });
  }
  retry_if_closed([&] { return folder_.remove(file_name("state", part.first_chunk)); });
}

// Failures are ignored here, since readers pass over empty rows and an empty last chunk.
void ChunkFiles::trim(uint64_t events) {
  if (chunks_ > 1 && events <= uint64_t{chunks_ - 1} * chunk_events_) {
    unmap(latest_);
    latest_ = std::exchange(previous_, nullptr);
    folder_.remove(file_name("events", --chunks_));
  }
  if (latest_ == nullptr) return;
  const size_t rows = events - uint64_t{chunks_ - 1} * chunk_events_;
  write_npy_header(latest_, rows);
  unmap(latest_);
  Descriptor file;
  if (folder_.open(file_name("events", chunks_ - 1), O_WRONLY, file) != 0) return;
  [[maybe_unused]] const int ignored = ftruncate(file.get(), file_bytes(rows));
}

// The mapping needs no descriptor once it is made, so the job cannot take it from us.
int ChunkFiles::map_new_file(const std::string& name, char*& mapping) {
  const size_t bytes = file_bytes(chunk_events_);
  Descriptor file;
  int error = folder_.open(name, O_RDWR | O_CREAT | O_TRUNC, file);
  if (error != 0) return error;
  // Writing to a sparse mapping on a full disk raises SIGBUS, so the space is reserved first.
  do {
    error = posix_fallocate(file.get(), 0, bytes);
  } while (error == EINTR);
  if (error != 0) return error;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) return errno;
  // A forked child never writes here, and its copy of the mapping would keep a deleted chunk on the disk.
  madvise(start, bytes, MADV_DONTFORK);

  // Page faults would be most of an event's cost, so they are all taken now.
  mapping = static_cast<char*>(start);
  for (size_t offset = 0; offset < bytes; offset += 4096) static_cast<volatile char*>(start)[offset] = 0;
  write_npy_header(mapping, chunk_events_);
  return 0;
}

int ChunkFiles::write_new_file(const std::string& name, std::span<const Event> events) {
  char header[kHeaderBytes];
  write_npy_header(header, events.size());
  Descriptor file;
  int error = folder_.open(name, O_WRONLY | O_CREAT | O_TRUNC, file);
  if (error == 0) error = write_all(file, header, sizeof header);
  if (error == 0) error = write_all(file, events.data(), events.size_bytes());
  if (error != 0) return error;
  // A network folder may report a full disk only when the file is closed.
  const int number = file.get();
  file.forget();
  return close(number) == 0 ? 0 : errno;
}

void ChunkFiles::unmap(char*& mapping) const {
  if (mapping != nullptr) munmap(std::exchange(mapping, nullptr), file_bytes(chunk_events_));
}

}  // namespace inductor_mem
