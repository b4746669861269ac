// Device memory is address space that cannot be touched, counted against the card's size. Pinned memory is real.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace inductor_mem::simulator::memory {

constexpr size_t kGranularity = 2 << 20;

struct Range {
  uintptr_t address;
  size_t bytes;
  int device;
  bool is_pinned_host = false;
};

uint64_t free_bytes(int device);

// Both return null, or false, if the card is full.
void* allocate(int device, size_t bytes);
bool take(int device, size_t bytes);
void give_back(int device, size_t bytes);

// Addresses alone, for expandable segments.
void* reserve(int device, size_t bytes);
// Undoes allocate() or reserve(). False if the address is not from either.
bool release(void* address);

void pin(void* address, size_t bytes);
std::optional<Range> unpin(void* address);

std::optional<Range> range_of(const void* address);
bool is_on_device(const void* address);

}  // namespace inductor_mem::simulator::memory
