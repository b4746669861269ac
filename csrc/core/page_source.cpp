#include "core/page_source.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>

namespace inductor_mem {
namespace {

// A vectorised kernel that reads a little past its tensor gets away with it under malloc. One spare page after each
// segment, never touched and so never resident, keeps it that way.
size_t with_spare_page(size_t size) { return size + static_cast<size_t>(getpagesize()); }

bool is_overcommit_off() {
  std::FILE* file = std::fopen("/proc/sys/vm/overcommit_memory", "re");
  if (file == nullptr) return false;
  const int mode = std::fgetc(file);
  std::fclose(file);
  return mode == '2';
}

bool has_resource_limit(int resource) {
  rlimit limit;
  return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

}  // namespace

AnonymousPages::AnonymousPages() : overcommit_is_off_(is_overcommit_off()) {}

void* AnonymousPages::map(size_t size, bool huge_pages) {
  const size_t kept = with_spare_page(size);
  const size_t slack = kHugePageSize;
  void* mapping = mmap(nullptr, kept + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;

  const size_t lead = -reinterpret_cast<uintptr_t>(mapping) % kHugePageSize;
  char* aligned = static_cast<char*>(mapping) + lead;
  if (lead != 0) munmap(mapping, lead);
  munmap(aligned + kept, slack - lead);
  if (huge_pages) madvise(aligned, size, MADV_HUGEPAGE);  // a hint: where it is refused, small pages serve
  return aligned;
}

void AnonymousPages::unmap(void* address, size_t size) { munmap(address, with_spare_page(size)); }

void AnonymousPages::unmap_part(void* address, size_t size, bool is_at_start, bool is_at_end) {
  // This frees the first huge page whole, although a little of it stays mapped as the spare page of what comes before.
  discard(address, size);
  const size_t begin = is_at_start ? 0 : with_spare_page(0), end = is_at_end ? with_spare_page(size) : size;
  munmap(static_cast<char*>(address) + begin, end - begin);
}

void AnonymousPages::discard(void* address, size_t size) { madvise(address, size, MADV_DONTNEED); }

void AnonymousPages::offer(void* address, size_t size) {
  if (madvise(address, size, MADV_FREE) != 0) discard(address, size);  // Some sandboxes lack the first.
}

// The job may set a resource limit at any time, so the answer is not kept.
bool AnonymousPages::limits_mappings() {
  return overcommit_is_off_ || has_resource_limit(RLIMIT_DATA) || has_resource_limit(RLIMIT_AS);
}

}  // namespace inductor_mem
