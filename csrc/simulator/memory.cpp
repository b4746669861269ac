#include "simulator/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <map>

#include "simulator/contents.h"
#include "simulator/machine.h"

namespace inductor_mem::simulator::memory {
namespace {

struct Entry {
  Range range;
  size_t charged = 0;
};

auto& entries = *new std::map<uintptr_t, Entry>;
uint64_t taken[kInstalledCards];
// Each range lies above the last, so that two runs of a job order their blocks alike. Address breaks the allocator's
// ties.
uintptr_t next_address = uintptr_t{0x100} << 32;

size_t rounded(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// The driver packs small allocations together, and gives the rest whole pages.
size_t charge_for(size_t bytes) { return rounded(bytes, bytes <= kGranularity / 2 ? 512 : kGranularity); }

}  // namespace

uint64_t free_bytes(int device) {
  const std::lock_guard lock(machine_lock());
  return card().total_bytes - std::min(card().total_bytes, card().context_bytes + taken[device]);
}

bool take(int device, size_t bytes) {
  const std::lock_guard lock(machine_lock());
  start_context(device);
  if (bytes > free_bytes(device)) return false;
  taken[device] += bytes;
  return true;
}

void give_back(int device, size_t bytes) {
  const std::lock_guard lock(machine_lock());
  taken[device] -= bytes;
}

void* reserve(int device, size_t bytes) {
  const std::lock_guard lock(machine_lock());
  const size_t length = rounded(bytes, kGranularity);
  void* start = mmap(reinterpret_cast<void*>(next_address), length, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<uintptr_t>(start);
  next_address += length;
  entries[address] = {{address, bytes, device}};
  return start;
}

void* allocate(int device, size_t bytes) {
  const std::lock_guard lock(machine_lock());
  if (bytes > card().total_bytes || !take(device, charge_for(bytes))) return nullptr;
  void* start = reserve(device, bytes);
  if (start == nullptr) {
    give_back(device, charge_for(bytes));
    return nullptr;
  }
  entries[reinterpret_cast<uintptr_t>(start)].charged = charge_for(bytes);
  return start;
}

bool release(void* address) {
  const std::lock_guard lock(machine_lock());
  const auto found = entries.find(reinterpret_cast<uintptr_t>(address));
  if (found == entries.end() || found->second.range.is_pinned_host) return false;
  const Range range = found->second.range;
  give_back(range.device, found->second.charged);
  contents::forget(range.address, range.bytes);
  munmap(address, rounded(range.bytes, kGranularity));
  entries.erase(found);
  return true;
}

void pin(void* address, size_t bytes) {
  const std::lock_guard lock(machine_lock());
  const auto start = reinterpret_cast<uintptr_t>(address);
  entries[start] = {{start, bytes, current_device(), true}};
}

std::optional<Range> unpin(void* address) {
  const std::lock_guard lock(machine_lock());
  const auto found = entries.find(reinterpret_cast<uintptr_t>(address));
  if (found == entries.end() || !found->second.range.is_pinned_host) return std::nullopt;
  return entries.extract(found).mapped().range;
}

std::optional<Range> range_of(const void* pointer) {
  const std::lock_guard lock(machine_lock());
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const auto above = entries.upper_bound(address);
  if (above == entries.begin()) return std::nullopt;
  const Range& range = std::prev(above)->second.range;
  return address < range.address + range.bytes ? std::optional(range) : std::nullopt;
}

bool is_on_device(const void* address) {
  const std::optional<Range> range = range_of(address);
  return range && !range->is_pinned_host;
}

}  // namespace inductor_mem::simulator::memory
