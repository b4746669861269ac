// Compiled on its own, beside the rest, because autograd's headers take as long as all the others together.
#include "torch/autograd_observer.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/util/Type.h>
#include <torch/csrc/autograd/function.h>

#include <cstring>

#include "core/labels.h"

// engine.h would add seconds to the build. The linker checks these three declarations.
namespace torch::autograd {
struct Engine {
  static Engine& get_default_engine();
  void queue_callback(std::function<void()> callback);
};
int get_current_graph_task_id();
}  // namespace torch::autograd

namespace inductor_mem::autograd {
namespace {

using Hooks = at::impl::VariableHooksInterface;
using GradFn = decltype(std::declval<Hooks>().grad_fn(std::declval<at::TensorBase>()));

// The interface gains methods from release to release. So rather than deriving from it, we copy the virtual table of
// torch's object, which has no other members, and replace three entries. The layout is the Itanium C++ ABI's.
struct CopiedHooks {
  static constexpr size_t kHeader = 2, kMethods = 48;

  const void* const* methods = table + kHeader;
  const void* table[kHeader + kMethods];

  void copy(const Hooks& stock) {
    std::memcpy(table, *reinterpret_cast<const void* const* const*>(&stock) - kHeader, sizeof table);
  }

  template <typename Method, typename Function>
  void replace(Method method, Function* function) {
    uintptr_t one_past_offset;
    std::memcpy(&one_past_offset, &method, sizeof one_past_offset);
    table[kHeader + one_past_offset / sizeof(void*)] = reinterpret_cast<const void*>(function);
  }

  Hooks* as_hooks() { return reinterpret_cast<Hooks*>(this); }
};

CopiedHooks ours;
Hooks* stock = nullptr;
Listeners listeners;
std::atomic<bool> is_observing = false;

// Where SavedVariable's two constructors continue after asking is_leaf().
const void* saving_addresses[2];
thread_local const void** address_being_learnt = nullptr;

// The leaf that one thread has met last in one backward pass. It has its gradient by the time that the thread meets the
// next, while it is still in the processor's cache, or when the pass ends. The pass owns this, however it ends.
struct LatestLeaf {
  int pass;
  at::TensorBase tensor;

  void replace(at::TensorBase next) {
    if (tensor.defined()) listeners.on_gradient(*tensor.unsafeGetTensorImpl(), pass);
    tensor = std::move(next);
  }
};
thread_local std::weak_ptr<LatestLeaf> latest_leaf;

bool is_accumulating() {
  const auto node = torch::autograd::get_current_node();
  return node && node->sequence_nr() == UINT64_MAX;  // which only AccumulateGrad has, so that it runs first
}

void note_leaf(const at::TensorBase& leaf) {
  if (!is_accumulating()) return;  // first, since most leaves are asked as they are saved or unpacked
  const int pass = torch::autograd::get_current_graph_task_id();
  if (pass == -1 || !leaf.requires_grad()) return;
  std::shared_ptr<LatestLeaf> latest = latest_leaf.lock();
  const bool is_same_pass = latest != nullptr && latest->pass == pass;
  if (is_same_pass && latest->tensor.is_same(leaf)) return;
  if (!is_same_pass) {
    latest_leaf = latest = std::make_shared<LatestLeaf>(LatestLeaf{pass, {}});
    torch::autograd::Engine::get_default_engine().queue_callback([latest] { latest->replace({}); });
  }
  latest->replace(leaf);
}

thread_local uint64_t told_up_to = 0;  // an operator asks several tensors, and the first is enough

GradFn observed_grad_fn(const Hooks*, const at::TensorBase& tensor) {
  if (!is_observing.load(std::memory_order_relaxed)) return stock->grad_fn(tensor);
  GradFn node = stock->grad_fn(tensor);  // first, because a stale view gets a new node here
  // No node is made without grad mode, and those of a tracer's fake tensors never run.
  const uint64_t sequence_number = next_sequence_number();
  if (sequence_number != told_up_to && !tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
    told_up_to = sequence_number;
    if (c10::GradMode::is_enabled()) listeners.on_operator();
  }
  if (!node) note_leaf(tensor);
  return node;
}

bool observed_is_leaf(const Hooks*, const at::TensorBase& tensor) {
  const bool is_leaf = stock->is_leaf(tensor);
  const void* const caller = __builtin_return_address(0);
  if (caller == saving_addresses[0] || caller == saving_addresses[1]) {
    // A compiled graph's sites have said what it saves.
    if (!is_observing.load(std::memory_order_relaxed) || current_position.running_context != 0) return is_leaf;
    const bool is_computed = !is_leaf && !(stock->is_view(tensor) && stock->is_leaf(stock->base(tensor)));
    const bool is_packed = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
    listeners.on_saved(*tensor.unsafeGetTensorImpl(), is_computed, is_packed);
  } else if (address_being_learnt != nullptr) {
    *std::exchange(address_being_learnt, nullptr) = caller;
  }
  return is_leaf;
}

bool observed_is_view(const Hooks*, const at::TensorBase& tensor) {
  if (is_observing.load(std::memory_order_relaxed) && current_position.running_context == 0) {
    const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
    if (meta != nullptr && meta->grad_fn_ && !tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
      const auto& node = *meta->grad_fn_;
      listeners.on_result({{node.thread_id(), node.sequence_nr()}, &typeid(node)});
    }
  }
  return stock->is_view(tensor);
}

// Saves a tensor in both ways, and checks that a plain call of is_leaf() can be told from them.
bool learn_saving_addresses() {
  const c10::InferenceMode normal_tensors(false);
  const auto saved_hooks = at::SavedTensorDefaultHooks::get_tls_state();
  at::SavedTensorDefaultHooks::set_tls_state({});
  const at::Tensor probe(c10::make_intrusive<c10::TensorImpl>(c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                              caffe2::TypeMeta::Make<float>(), c10::kCPU));
  const void *direct = nullptr, *optional = nullptr, *plain = nullptr;
  address_being_learnt = &direct;
  torch::autograd::SavedVariable(probe, false);
  address_being_learnt = &optional;
  torch::autograd::SavedVariable(std::optional(probe), false);
  address_being_learnt = &plain;
  probe.is_leaf();
  address_being_learnt = nullptr;
  at::SavedTensorDefaultHooks::set_tls_state(saved_hooks);
  if (direct == nullptr || optional == nullptr || plain == direct || plain == optional) return false;
  saving_addresses[0] = direct;
  saving_addresses[1] = optional;
  return true;
}

}  // namespace

bool start_observing(const Listeners& given) {
  if (stock == nullptr) {
    listeners = given;
    stock = at::impl::GetVariableHooks();
    if (c10::demangle(typeid(*stock).name()) == "torch::autograd::VariableHooks") {
      ours.copy(*stock);
      ours.replace(&Hooks::grad_fn, observed_grad_fn);
      ours.replace(&Hooks::is_leaf, observed_is_leaf);
      ours.replace(&Hooks::is_view, observed_is_view);
      at::impl::SetVariableHooks(ours.as_hooks());
      learn_saving_addresses();
      at::impl::SetVariableHooks(stock);
    }
  }
  if (saving_addresses[0] == nullptr) return false;
  if (at::impl::GetVariableHooks() == stock) at::impl::SetVariableHooks(ours.as_hooks());
  return is_observing = true;
}

void stop_observing() {
  is_observing = false;
  if (at::impl::GetVariableHooks() == ours.as_hooks()) at::impl::SetVariableHooks(stock);
}

uint64_t next_sequence_number() { return at::sequence_number::peek(); }

NodeId next_node() { return {at::RecordFunction::currentThreadId(), next_sequence_number()}; }

std::optional<RunningNode> running_node() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return std::nullopt;
  return RunningNode{{node->thread_id(), node->sequence_nr()}, &typeid(*node)};
}

std::string name_of(const std::type_info& node_type) {
  std::string name = c10::demangle(node_type.name());
  while (name.ends_with('>')) name.pop_back();  // CppNode<its::Function>
  name.erase(0, name.find_last_of(":<") + 1);
  return name == "PyNode" ? "" : name;
}

}  // namespace inductor_mem::autograd
