// Opens files in a recording's folder without ever touching one of the job's.
//
// A job may close every descriptor, as daemonising code does, and its next files then get the same numbers. So ours
// are moved to high numbers, and each is compared with its file's device and inode before it is used or closed.
// inductor_mem/recording/descriptors.py does the same for the metadata. Not thread-safe.
#pragma once

#include <sys/stat.h>

#include <string>
#include <utility>

namespace inductor_mem {

class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(int number, const struct stat& file) : number_(number), device_(file.st_dev), inode_(file.st_ino) {}
  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  // Returns -1 once the job has closed it, so that a system call fails with EBADF.
  int get() const;
  void forget() { number_ = -1; }

 private:
  int number_ = -1;
  dev_t device_ = 0;
  ino_t inode_ = 0;
};

class RecordingFolder {
 public:
  // Takes a descriptor, not a path, because the job may change directory or rename the folder. It keeps a copy.
  explicit RecordingFolder(int folder_fd);

  // These return an errno value, or 0. EBADF means that the job closed a descriptor meanwhile, so try again.
  int open(const std::string& name, int flags, Descriptor& file);
  int rename(const std::string& from, const std::string& to);
  int remove(const std::string& name);

 private:
  int reopen_if_closed();
  void remember_path();

  struct stat identity_ = {};
  Descriptor descriptor_;
  std::string path_;  // where the folder was last seen
};

}  // namespace inductor_mem
