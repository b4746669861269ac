// Stands in for cuFFT, which cannot plan without a device.
//
// Its manual says that a work area holds up to eight complex copies of the data. What benchmarks/workspaces.py found on
// an H100 is allocated, and the rest counts against a close call.
#include <library_types.h>

#include <algorithm>
#include <vector>

#include "simulator/planning.h"
#include "simulator/work.h"

namespace inductor_mem::simulator {
namespace {

constexpr int kFftSuccess = 0, kFftExecutionFailed = 6;
constexpr uint64_t kMostCopies = 8;
constexpr long long kMostPointsWithoutWorkArea = 8192;

auto& streams_of_plans = *new std::vector<cudaStream_t>;

// Other lengths are transformed by way of a longer one.
bool has_only_small_factors(long long points) {
  for (const int factor : {2, 3, 5, 7}) {
    while (points > 1 && points % factor == 0) points /= factor;
  }
  return points == 1;
}

// Returns the size of the work area for one axis, in complex copies of the data.
double copies_for(long long points, bool is_real) {
  const bool is_smooth = has_only_small_factors(points);
  const bool fits_one_kernel = (is_smooth ? points : 4 * points) <= kMostPointsWithoutWorkArea;
  const double as_complex = fits_one_kernel ? 0 : is_smooth ? 1 : 4;
  if (!is_real) return as_complex;
  // An even count of real points is taken as half as many complex ones. An odd count is first made complex.
  return points % 2 == 0 ? as_complex / 2 : std::max(1.0, as_complex * 0.64);
}

cudaStream_t stream_of_plan(int plan) {
  const std::lock_guard lock(machine_lock());
  return streams_of_plans.at(plan);
}

}  // namespace

extern "C" {

int cufftCreate(int* plan) {
  const std::lock_guard lock(machine_lock());
  *plan = streams_of_plans.size();
  streams_of_plans.push_back(nullptr);
  return kFftSuccess;
}

int cufftDestroy(int) { return kFftSuccess; }

int cufftSetAutoAllocation(int, int) { return kFftSuccess; }

int cufftSetWorkArea(int, void*) { return kFftSuccess; }

int cufftSetStream(int plan, cudaStream_t stream) {
  const std::lock_guard lock(machine_lock());
  streams_of_plans.at(plan) = stream;
  return kFftSuccess;
}

int cufftXtMakePlanMany(int, int rank, long long* points, long long*, long long, long long, cudaDataType input,
                        long long*, long long, long long, cudaDataType output, long long batch, size_t* bytes,
                        cudaDataType arithmetic) {
  uint64_t copy_bytes = batch * (arithmetic == CUDA_C_64F ? 16 : arithmetic == CUDA_C_32F ? 8 : 4);
  double copies = 0;
  for (int axis = 0; axis < rank; ++axis) {
    copy_bytes *= points[axis];
    copies = std::max(copies, copies_for(points[axis], input != output && axis == rank - 1));
  }
  *bytes = copies * copy_bytes;
  note_estimate("cuFFT's work area is taken to be as on an H100", kMostCopies * copy_bytes - *bytes);
  return kFftSuccess;
}

int cufftXtExec(int plan, void*, void*, int) {
  return launch_kernel(stream_of_plan(plan), __func__) == cudaSuccess ? kFftSuccess : kFftExecutionFailed;
}

}  // extern "C"
}  // namespace inductor_mem::simulator
