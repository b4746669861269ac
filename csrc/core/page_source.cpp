#include "core/page_source.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace inductor_mem {
namespace {

// A vectorised kernel that reads a little past its tensor gets away with it under malloc. One spare page after each
// segment, never touched and so never resident, keeps it that way.
size_t with_spare_page(size_t size) { return size + static_cast<size_t>(getpagesize()); }

}  // namespace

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

}  // namespace inductor_mem
