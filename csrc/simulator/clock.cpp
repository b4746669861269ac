#include "simulator/clock.h"

#include <atomic>
#include <cmath>
#include <cstdint>

namespace inductor_mem::simulator {
namespace {

// These are an H100's. benchmarks/padding_choices.py compares the choices that follow from them with a real card's.
// They lean a little toward padding, which usually needs more memory, so that a close choice errs safely.
constexpr double kMicrosecondsForLaunch = 2;
constexpr double kBytesPerMicrosecond = 3e6;
constexpr double kCopiedPerMicrosecond = 0.5e6, kTransposedPerMicrosecond = 0.14e6;  // elements

struct MultiplicationsPerMicrosecond {
  double aligned;
  double even;  // rows of an even number of elements
  double odd;
};
constexpr MultiplicationsPerMicrosecond k16BitRate{390e6, 110e6, 60e6}, kTensorFloat32Rate{135e6, 55e6, 55e6};

// All is shown this much slower, so that benchmarks which run for a given time make few launches.
constexpr double kSlowdown = 250;

// Whole numbers, so that equal work takes exactly equal time however long the job has run.
std::atomic<int64_t> microseconds = 0;

void pass_time(double real_microseconds) { microseconds += std::llround(real_microseconds * kSlowdown); }

}  // namespace

double now_ms() { return microseconds / 1e3; }

void charge_for_launch() { pass_time(kMicrosecondsForLaunch); }

void charge_for_writing(size_t bytes) { pass_time(bytes / kBytesPerMicrosecond); }

void charge_for_copy(size_t elements, bool transposes) {
  pass_time(elements / (transposes ? kTransposedPerMicrosecond : kCopiedPerMicrosecond));
}

void charge_for_product(Product kind, double multiplications, long long leading_sizes) {
  const MultiplicationsPerMicrosecond rate = kind == Product::k16Bit ? k16BitRate : kTensorFloat32Rate;
  const int elements_in_16_bytes = kind == Product::k16Bit ? 8 : 4;
  const double misaligned = leading_sizes % 2 == 0 ? rate.even : rate.odd;
  pass_time(multiplications / (leading_sizes % elements_in_16_bytes == 0 ? rate.aligned : misaligned));
}

}  // namespace inductor_mem::simulator
