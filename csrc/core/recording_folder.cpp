#include "core/recording_folder.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <utility>

namespace inductor_mem {
namespace {

// The kernel's table is as long as the highest number, and every fork copies it, so we stay near this one.
constexpr rlim_t kHighDescriptor = 4096;
// The Python side takes the numbers below these, so that neither mistakes the other's folder for its own.
constexpr rlim_t kNativeDescriptors = 32;

// Returns -1 if no high number is free.
int copy_to_high_number(int number) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t end = std::min(limit.rlim_cur, kHighDescriptor);
  return fcntl(number, F_DUPFD_CLOEXEC, static_cast<int>(std::max(end, kNativeDescriptors + 3) - kNativeDescriptors));
}

Descriptor moved_to_high_number(int number, const struct stat& file) {
  Descriptor low(number, file);
  const int high = copy_to_high_number(low.get());
  return high < 0 ? std::move(low) : Descriptor(high, file);
}

}  // namespace

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  std::swap(device_, other.device_);
  std::swap(inode_, other.inode_);
  return *this;
}

Descriptor::~Descriptor() {
  if (get() >= 0) close(number_);
}

int Descriptor::get() const {
  struct stat file;
  return number_ >= 0 && fstat(number_, &file) == 0 && file.st_dev == device_ && file.st_ino == inode_ ? number_ : -1;
}

RecordingFolder::RecordingFolder(int folder_fd) {
  if (fstat(folder_fd, &identity_) != 0) return;
  const int high = copy_to_high_number(folder_fd);
  descriptor_ = Descriptor(high >= 0 ? high : fcntl(folder_fd, F_DUPFD_CLOEXEC, 3), identity_);
  remember_path();
}

int RecordingFolder::open(const std::string& name, int flags, Descriptor& file) {
  if (const int error = reopen_if_closed()) return error;
  const int number = openat(descriptor_.get(), name.c_str(), flags | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (number < 0) return errno;
  // The identity comes from the name, because the number may already stand for a file of the job's.
  struct stat identity;
  while (fstatat(descriptor_.get(), name.c_str(), &identity, AT_SYMLINK_NOFOLLOW) != 0) {
    if (const int error = errno == EBADF ? reopen_if_closed() : errno) return error;
  }
  file = moved_to_high_number(number, identity);
  return 0;
}

int RecordingFolder::rename(const std::string& from, const std::string& to) {
  if (const int error = reopen_if_closed()) return error;
  const int folder = descriptor_.get();
  return renameat(folder, from.c_str(), folder, to.c_str()) == 0 ? 0 : errno;
}

int RecordingFolder::remove(const std::string& name) {
  if (const int error = reopen_if_closed()) return error;
  return unlinkat(descriptor_.get(), name.c_str(), 0) == 0 ? 0 : errno;
}

int RecordingFolder::reopen_if_closed() {
  if (descriptor_.get() < 0) {
    struct stat found;
    if (stat(path_.c_str(), &found) != 0) return errno;
    if (found.st_dev != identity_.st_dev || found.st_ino != identity_.st_ino) return ESTALE;
    const int number = ::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (number < 0) return errno;
    Descriptor reopened = moved_to_high_number(number, identity_);
    // The new descriptor may have the old one's number, which must not be closed on the old one's behalf.
    descriptor_.forget();
    descriptor_ = std::move(reopened);
  }
  remember_path();
  return 0;
}

void RecordingFolder::remember_path() {
  char path[PATH_MAX];
  const ssize_t length = readlink(("/proc/self/fd/" + std::to_string(descriptor_.get())).c_str(), path, sizeof path);
  if (length > 0) path_.assign(path, length);
}

}  // namespace inductor_mem
