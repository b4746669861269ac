// Makes the caching allocator torch's CPU allocator, and follows the storages that it did not allocate.
#pragma once

#include <c10/core/StorageImpl.h>

#include "core/caching_allocator.h"

namespace inductor_mem::cpu {

CachingAllocator& cache();

// Throws c10::OutOfMemoryError, after telling the observer the request and what the limit leaves. No lock is then held.
void* allocate_or_throw(size_t size);
using FailureObserver = void (*)(size_t requested, std::optional<size_t> room);
void set_failure_observer(FailureObserver observer);

// Switching on installs the allocator for good, since its pointers may come back at any time. While off, it passes
// requests to the allocator it replaced. Returns false if another one holds the place with a higher priority.
bool set_active(bool on);
bool active();

// Enters a storage into the ledger although it came from elsewhere. One that torch did not allocate (a mapped file,
// a numpy array) is taken only with `foreign_too`.
void adopt(const c10::intrusive_ptr<c10::StorageImpl>& storage, bool foreign_too);

// Foreign storages end without telling us. This looks, and reports those that have.
void sweep_foreign_storages();

void before_fork();
void after_fork();

}  // namespace inductor_mem::cpu
