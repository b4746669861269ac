// Stands in for cuDNN's handles and launches. The real cuDNN still chooses engines and sizes their workspaces.
//
// It can plan without a device, from a description of the card. So each descriptor of the backend interface that torch
// would tie to a handle is given that description instead.
#include <dlfcn.h>

#include <sstream>
#include <string>
#include <unordered_map>

#include "simulator/dnn.h"
#include "simulator/planning.h"
#include "simulator/work.h"

namespace inductor_mem::simulator {
namespace {

struct DnnHandle {
  cudaStream_t stream = nullptr;
};

auto& card_attributes = *new std::unordered_map<cudnnBackendDescriptor_t, cudnnBackendAttributeName_t>;

// Finalizing a plan for attention compiles a kernel, which takes half a second for each new length, and so for each
// token of a generation. Torch only asks such a plan for its workspace, which the engine's configuration knows too.
auto& attention_workspaces = *new std::unordered_map<cudnnBackendDescriptor_t, int64_t>;
thread_local bool is_planning_convolution = false;

void note_workspace(cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t configuration) {
  int64_t bytes = 0, count = 0;
  if (REAL(cudnnBackendGetAttribute)(configuration, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &count,
                                     &bytes) == CUDNN_STATUS_SUCCESS) {
    const std::lock_guard lock(machine_lock());
    attention_workspaces[plan] = bytes;
  }
}

std::optional<int64_t> attention_workspace_of(cudnnBackendDescriptor_t plan) {
  const std::lock_guard lock(machine_lock());
  const auto found = attention_workspaces.find(plan);
  return found == attention_workspaces.end() ? std::nullopt : std::optional(found->second);
}

std::string card_as_json() {
  std::ostringstream text;
  const auto three = [](const int (&sizes)[3]) {
    return "[" + std::to_string(sizes[0]) + "," + std::to_string(sizes[1]) + "," + std::to_string(sizes[2]) + "]";
  };
  text << R"({"deviceVer":)" << 100 * card().major + 10 * card().minor;
  const auto add = [&](const char* key, const auto& value) { text << ",\"" << key << "\":" << value; };
  add("multiProcessorCount", card().multiprocessors);
  add("warpSize", kWarpSize);
  add("maxSharedMemoryPerBlock", kStaticSharedBytes);
  add("maxSharedMemoryPerBlockOptin", shared_bytes_per_block());
  add("reservedSharedMemoryPerBlock", reserved_shared_bytes());
  add("maxRegistersPerSM", kRegistersPerMultiprocessor);
  add("regsPerBlock", kRegistersPerMultiprocessor);
  add("maxCtasPerSM", card().blocks_per_multiprocessor);
  add("maxThreadsPerBlock", kThreadsPerBlock);
  add("maxThreadsPerSM", card().threads_per_multiprocessor);
  add("maxBlockSize", three(kMostBlockSizes));
  add("maxGridSize", three(kMostGridSizes));
  add("totalGlobalMem", card().total_bytes);
  add("l2CacheSize", card().l2_cache_bytes);
  add("smClockRateKHz", card().clock_khz);
  add("memClockRateKHz", card().memory_clock_khz);
  add("cudaDeviceId", 0);
  add("pciDeviceId", 0);
  add("isTccDriver", 0);
  add("supportCoopLaunch", 1);
  add("driverVer", CUDART_VERSION);
  add("deviceName", '"' + std::string(card().name) + '"');
  return text.str() + "}";
}

// Null if this cuDNN cannot plan without a device.
cudnnBackendDescriptor_t describe_card() {
  const std::string json = card_as_json();
  cudnnBackendDescriptor_t described = nullptr;
  const bool has_failed = REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &described) ||
                          REAL(cudnnBackendSetAttribute)(described, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                                         CUDNN_TYPE_CHAR, json.size(), json.data()) ||
                          REAL(cudnnBackendFinalize)(described);
  return has_failed ? nullptr : described;
}

std::optional<cudnnBackendAttributeName_t> card_attribute_of(cudnnBackendDescriptorType_t type) {
  if (type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) return CUDNN_ATTR_ENGINEHEUR_DEVICEPROP;
  if (type == CUDNN_BACKEND_ENGINE_DESCRIPTOR) return CUDNN_ATTR_ENGINE_DEVICEPROP;
  if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) return CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP;
  return std::nullopt;
}

std::optional<cudnnBackendAttributeName_t> take_card_attribute(cudnnBackendDescriptor_t descriptor) {
  const std::lock_guard lock(machine_lock());
  const auto entry = card_attributes.extract(descriptor);
  return entry ? std::optional(entry.mapped()) : std::nullopt;
}

// cuDNN answers these only with a real handle. Batch norm needs a workspace only in its mode for channels-last tensors.
cudnnStatus_t size_for_batch_norm(cudnnBatchNormMode_t mode, size_t* bytes) {
  *bytes = 0;
  if (mode == CUDNN_BATCHNORM_SPATIAL_PERSISTENT) {
    note_estimate("cuDNN's workspace for a channels-last batch norm is taken as 0 bytes");
  }
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

void* real_dnn_function(const char* name) {
  static void* const library = dlopen(("libcudnn.so." + std::to_string(CUDNN_MAJOR)).c_str(), RTLD_LAZY);
  return dlsym(library, name);
}

cudnnStatus_t launch_on(cudnnHandle_t handle, const char* name) {
  const cudaError_t status = launch_kernel(reinterpret_cast<DnnHandle*>(handle)->stream, name);
  return status == cudaSuccess ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = reinterpret_cast<cudnnHandle_t>(new DnnHandle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete reinterpret_cast<DnnHandle*>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  reinterpret_cast<DnnHandle*>(handle)->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = reinterpret_cast<DnnHandle*>(handle)->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* descriptor) {
  const WithoutDriver scope;
  const cudnnStatus_t status = REAL(cudnnBackendCreateDescriptor)(type, descriptor);
  const std::lock_guard lock(machine_lock());
  if (const auto name = card_attribute_of(type); name && !status) card_attributes[*descriptor] = *name;
  if (type == CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR) is_planning_convolution = true;
  if (type == CUDNN_BACKEND_MATMUL_DESCRIPTOR) is_planning_convolution = false;
  return status;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  const WithoutDriver scope;
  take_card_attribute(descriptor);
  const std::lock_guard lock(machine_lock());
  attention_workspaces.erase(descriptor);
  return REAL(cudnnBackendDestroyDescriptor)(descriptor);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  const WithoutDriver scope;
  if (type == CUDNN_TYPE_HANDLE) return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG && !is_planning_convolution) {
    note_workspace(descriptor, *static_cast<const cudnnBackendDescriptor_t*>(values));
  }
  return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* count, void* values) {
  const WithoutDriver scope;
  if (const auto bytes = attention_workspace_of(descriptor);
      bytes && name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    give(count, 1);
    give(static_cast<int64_t*>(values), *bytes);
    return CUDNN_STATUS_SUCCESS;
  }
  return REAL(cudnnBackendGetAttribute)(descriptor, name, type, room, count, values);
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  if (attention_workspace_of(descriptor)) return CUDNN_STATUS_SUCCESS;
  {
    const WithoutDriver scope;
    const auto name = take_card_attribute(descriptor);
    if (!name) return REAL(cudnnBackendFinalize)(descriptor);
    if (static const cudnnBackendDescriptor_t described = describe_card(); described != nullptr) {
      const cudnnStatus_t status =
          REAL(cudnnBackendSetAttribute)(descriptor, *name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &described);
      return status ? status : REAL(cudnnBackendFinalize)(descriptor);
    }
  }
  return static_cast<cudnnStatus_t>(refuse("this release of cuDNN", CUDNN_STATUS_NOT_SUPPORTED));
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
  return launch_on(handle, __func__);
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t mode,
                                                                       cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
                                                                       cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                       cudnnTensorDescriptor_t,
                                                                       cudnnActivationDescriptor_t, size_t* bytes) {
  return size_for_batch_norm(mode, bytes);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t mode,
                                                                cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnActivationDescriptor_t,
                                                                size_t* bytes) {
  return size_for_batch_norm(mode, bytes);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t, cudnnBatchNormMode_t mode,
                                                                   cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
                                                                   cudnnTensorDescriptor_t, size_t* bytes) {
  return size_for_batch_norm(mode, bytes);
}

DNN_LAUNCH_ONLY(BatchNormalizationForwardTrainingEx)
DNN_LAUNCH_ONLY(BatchNormalizationForwardInference)
DNN_LAUNCH_ONLY(BatchNormalizationBackwardEx)
DNN_LAUNCH_ONLY(SpatialTfGridGeneratorForward)
DNN_LAUNCH_ONLY(SpatialTfGridGeneratorBackward)
DNN_LAUNCH_ONLY(SpatialTfSamplerForward)
DNN_LAUNCH_ONLY(SpatialTfSamplerBackward)

}  // extern "C"
}  // namespace inductor_mem::simulator
