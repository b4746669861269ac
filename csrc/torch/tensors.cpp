#include "torch/tensors.h"

#include <ATen/core/TensorBase.h>

#include "torch/cpu_allocator.h"
#include "torch/process.h"
#include "torch/user_metadata.h"

namespace inductor_mem::tensors {
namespace {

c10::StorageImpl& storage_of(const c10::TensorImpl& tensor) { return *tensor.unsafe_storage().unsafeGetStorageImpl(); }

bool is_on_host(const c10::TensorImpl& tensor) { return storage_of(tensor).device_type() == c10::DeviceType::CPU; }

void adopt_storage(const c10::TensorImpl& tensor, bool foreign_too) {
  cpu::adopt(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage_of(tensor)), foreign_too);
}

}  // namespace

uint64_t storage_address(const c10::TensorImpl& tensor) {
  if (!tensor.unsafe_storage()) return 0;
  c10::StorageImpl& storage = storage_of(tensor);
  if (storage.sym_nbytes().is_heap_allocated() || storage.nbytes() == 0) return 0;
  // The checked accessors would throw for a fake tensor, and copy a copy-on-write one.
  return reinterpret_cast<uint64_t>(storage._mutable_data_ptr_no_checks().get());
}

bool fills_storage(const c10::TensorImpl& tensor) {
  return storage_address(tensor) != 0 && tensor.numel() * tensor.itemsize() >= storage_of(tensor).nbytes();
}

void relabel(const c10::TensorImpl& tensor, uint32_t site) {
  Label label = allocation_label();
  label.site = site;
  label.context = current_position.running_context;
  if (const uint64_t address = storage_address(tensor)) ledger().relabel(address, label);
}

void refine(const c10::TensorImpl& tensor, uint32_t call_site, uint32_t site) {
  if (const uint64_t address = storage_address(tensor)) ledger().refine(address, call_site, site);
}

bool claim(const c10::TensorImpl& tensor, uint32_t owner, Claim kind) {
  const uint64_t address = storage_address(tensor);
  if (address == 0) return true;
  const size_t size = storage_of(tensor).nbytes();
  if (kind == Claim::kState && !fills_storage(tensor)) return false;
  if (is_on_host(tensor)) {
    if (!cpu::active()) return true;
    const auto block = ledger().find(address);
    if (!block || block->size != size) adopt_storage(tensor, kind != Claim::kInput);
  }
  ledger().claim(address, size, owner, kind != Claim::kInput);
  return true;
}

void adopt(const c10::TensorImpl& tensor) {
  if (storage_address(tensor) != 0 && is_on_host(tensor)) adopt_storage(tensor, false);
}

bool is_unlabelled(const c10::TensorImpl& tensor) {
  const uint64_t address = storage_address(tensor);
  if (address == 0) return false;
  if (const auto block = ledger().find(address)) return block->label.site == 0 && block->owner == 0;
  return is_on_host(tensor) && cpu::active();
}

bool awaits_state_claim(const c10::TensorImpl& tensor) {
  const uint64_t address = storage_address(tensor);
  if (address == 0 || (is_on_host(tensor) && !cpu::active())) return false;
  const auto block = ledger().find(address);
  return block ? !block->is_state : is_on_host(tensor);
}

const c10::TensorImpl* gradient_of(const c10::TensorImpl& tensor) {
  // at::Tensor only adds methods to TensorBase, and its header would double the build time.
  const auto& gradient = reinterpret_cast<const at::TensorBase&>(tensor.grad());
  return gradient.defined() ? gradient.unsafeGetTensorImpl() : nullptr;
}

}  // namespace inductor_mem::tensors
