// What device memory holds, as far as that is known.
//
// Each byte is true or made up. A true byte is what a real card would hold. A made-up byte is zero, or was worked out
// from other made-up bytes. Only small tensors are ever stored, so most memory costs nothing and reads as made-up
// zeros.
#pragma once

#include <cstddef>
#include <cstdint>

namespace inductor_mem::simulator::contents {

// The largest tensors whose values are kept.
constexpr size_t kMostIntegerBytes = 8 << 20;
constexpr size_t kMostFloatBytes = 256 << 10;

// `truth` has a 1 for each true byte, and may be null. Returns whether all are true.
bool read(uintptr_t address, size_t size, uint8_t* bytes, uint8_t* truth);
// Without `truth`, all are true.
void write(uintptr_t address, size_t size, const uint8_t* bytes, const uint8_t* truth);
void copy(uintptr_t destination, uintptr_t source, size_t size);

// Makes the bytes made-up zeros.
void forget(uintptr_t address, size_t size);
// Makes them made up, but keeps them as the best guess.
void doubt(uintptr_t address, size_t size);
void doubt_everything();

}  // namespace inductor_mem::simulator::contents
