// The simulated machine's clock. Its times are made up, and only serve to rank the choices that torch makes by timing.
//
// The one such choice that changes memory much is whether Inductor pads a matrix product. So work is charged for what
// decides that: launches, bytes written, copies, and products, whose fast kernels need rows of whole 16 bytes.
#pragma once

#include <cstddef>

namespace inductor_mem::simulator {

enum class Product { k16Bit, kTensorFloat32 };

double now_ms();
void charge_for_launch();
void charge_for_writing(size_t bytes);
void charge_for_copy(size_t elements, bool transposes);
// `leading_sizes` is the bitwise or of the three matrices' leading dimensions.
void charge_for_product(Product kind, double multiplications, long long leading_sizes);

}  // namespace inductor_mem::simulator
