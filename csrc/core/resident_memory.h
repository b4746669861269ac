// Asks the system how much of this process is in memory.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <optional>

namespace inductor_mem {

// Pages of mapped files and of shared memory are left out, and with them our own recording.
inline std::optional<uint64_t> anonymous_resident_bytes() {
  // The file is opened each time, because a job may fork, or close every descriptor.
  const int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  if (file < 0) return std::nullopt;
  char text[128] = {};
  const bool is_read = read(file, text, sizeof text - 1) > 0;
  close(file);
  unsigned long resident = 0, shared = 0;
  if (!is_read || std::sscanf(text, "%*u %lu %lu", &resident, &shared) != 2 || resident <= shared) return std::nullopt;
  return (resident - shared) * sysconf(_SC_PAGESIZE);
}

// `address` must be the start of a page. A part that another thread has just unmapped counts as not resident.
inline uint64_t resident_bytes_in(uint64_t address, uint64_t size) {
  const uint64_t page = sysconf(_SC_PAGESIZE);
  std::array<unsigned char, 4096> flags;
  uint64_t resident = 0;
  for (uint64_t done = 0; done < size; done += flags.size() * page) {
    const uint64_t pages = std::min<uint64_t>(flags.size(), (size - done) / page);
    if (mincore(reinterpret_cast<void*>(address + done), pages * page, flags.data()) != 0) continue;
    resident += std::count_if(flags.begin(), flags.begin() + pages, [](unsigned char each) { return each & 1; });
  }
  return resident * page;
}

}  // namespace inductor_mem
