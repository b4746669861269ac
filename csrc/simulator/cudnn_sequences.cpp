// Stands in for cuDNN's recurrent layers and CTC loss, which have no interface that plans without a device.
#include <algorithm>

#include "simulator/dnn.h"
#include "simulator/planning.h"
#include "simulator/runtime.h"

namespace inductor_mem::simulator {
namespace {

// A generator's state for each of 1,024 threads on each multiprocessor.
constexpr size_t kDropoutBytesPerMultiprocessor = 1024 * 48;

// torch leaves longer targets to its own kernel.
constexpr int kLongestCtcTarget = 255;

// The algorithm keeps the probabilities, and two tables with a column for each label and each blank around it.
cudnnStatus_t size_for_ctc(cudnnTensorDescriptor_t probabilities, const int* target_lengths, size_t* bytes) {
  cudnnDataType_t type;
  int rank, sizes[3], strides[3];
  if (const cudnnStatus_t status = REAL(cudnnGetTensorNdDescriptor)(probabilities, 3, &type, &rank, sizes, strides)) {
    return status;
  }
  const int longest_target =
      target_lengths && sizes[1] > 0 ? *std::max_element(target_lengths, target_lengths + sizes[1]) : kLongestCtcTarget;
  *bytes = sizeof(float) * sizes[0] * sizes[1] * (sizes[2] + 2 * (2 * longest_target + 1));
  note_estimate("cuDNN's workspace for a CTC loss is taken to be the tables of its algorithm", 2 * *bytes);
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t* bytes) {
  *bytes = kDropoutBytesPerMultiprocessor * card().multiprocessors;
  return CUDNN_STATUS_SUCCESS;
}

// Without states, the real function launches nothing. Sizes depend only on the probability.
cudnnStatus_t cudnnSetDropoutDescriptor(cudnnDropoutDescriptor_t dropout, cudnnHandle_t, float probability, void*,
                                        size_t, unsigned long long seed) {
  return REAL(cudnnSetDropoutDescriptor)(dropout, StandInHandle(), probability, nullptr, 0, seed);
}

cudnnStatus_t cudnnRestoreDropoutDescriptor(cudnnDropoutDescriptor_t dropout, cudnnHandle_t handle, float probability,
                                            void* states, size_t bytes, unsigned long long seed) {
  return cudnnSetDropoutDescriptor(dropout, handle, probability, states, bytes, seed);
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t layers, size_t* bytes) {
  return REAL(cudnnGetRNNWeightSpaceSize)(StandInHandle(), layers, bytes);
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t layers, int32_t layer, size_t bytes,
                                      const void* weights, int32_t gate, cudnnTensorDescriptor_t matrix,
                                      void** matrix_address, cudnnTensorDescriptor_t bias, void** bias_address) {
  return REAL(cudnnGetRNNWeightParams)(StandInHandle(), layers, layer, bytes, weights, gate, matrix, matrix_address,
                                       bias, bias_address);
}

// The real function gives both sizes, and then fails to find a device, for which it might have raised the first.
cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t layers, cudnnForwardMode_t mode,
                                        cudnnRNNDataDescriptor_t input, size_t* workspace, size_t* reserve) {
  size_t workspace_bytes = 0, reserve_bytes = 0;
  const cudnnStatus_t status =
      REAL(cudnnGetRNNTempSpaceSizes)(StandInHandle(), layers, mode, input, &workspace_bytes, &reserve_bytes);
  const bool has_sizes = workspace_bytes > 0 && (reserve_bytes > 0 || mode == CUDNN_FWD_MODE_INFERENCE);
  if (status != CUDNN_STATUS_SUCCESS && !(status == CUDNN_STATUS_EXECUTION_FAILED_CUDART && has_sizes)) {
    return static_cast<cudnnStatus_t>(refuse(__func__, CUDNN_STATUS_NOT_SUPPORTED));
  }
  give(workspace, workspace_bytes);
  give(reserve, reserve_bytes);
  note_estimate("cuDNN sized the workspace of a recurrent layer without a device", workspace_bytes);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetCTCLossWorkspaceSize(cudnnHandle_t, cudnnTensorDescriptor_t probabilities,
                                           cudnnTensorDescriptor_t, const int*, const int* target_lengths, const int*,
                                           cudnnCTCLossAlgo_t, cudnnCTCLossDescriptor_t, size_t* bytes) {
  return size_for_ctc(probabilities, target_lengths, bytes);
}

// This form has its lengths on the device, so it must make room for the longest.
cudnnStatus_t cudnnGetCTCLossWorkspaceSize_v8(cudnnHandle_t, cudnnCTCLossAlgo_t, cudnnCTCLossDescriptor_t,
                                              cudnnTensorDescriptor_t probabilities, cudnnTensorDescriptor_t,
                                              size_t* bytes) {
  return size_for_ctc(probabilities, nullptr, bytes);
}

DNN_LAUNCH_ONLY(RNNForward)
DNN_LAUNCH_ONLY(RNNBackwardData_v8)
DNN_LAUNCH_ONLY(RNNBackwardWeights_v8)
DNN_LAUNCH_ONLY(CTCLoss)
DNN_LAUNCH_ONLY(CTCLoss_v8)

}  // extern "C"
}  // namespace inductor_mem::simulator
