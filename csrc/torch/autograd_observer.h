// Tells what eager autograd is doing, without a hook on any node, tensor or module.
//
// torch reaches a tensor's autograd methods through one replaceable object, its VariableHooks. While we observe, that
// is a copy whose grad_fn(), is_leaf() and is_view() tell us, and then do just what torch's do:
//
// - Each operator asks its inputs for their grad_fn right after it has made its node.
// - AccumulateGrad asks its leaf for its grad_fn, before it stores the gradient.
// - The constructor of SavedVariable asks each tensor that autograd saves whether it is a leaf.
// - An autograd.Function asks each result whether it is a view, once its forward has returned.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <typeinfo>

namespace c10 {
struct TensorImpl;
}

namespace inductor_mem::autograd {

// Each thread numbers the nodes that it makes.
struct NodeId {
  uint64_t thread, sequence;
};

struct RunningNode {
  NodeId id;
  const std::type_info* type;
};

// None is called under an allocator's lock, and none may throw.
struct Listeners {
  // This thread may have made a node just now.
  void (*on_operator)() noexcept;
  // A result of this node was asked whether it is a view. For an autograd.Function's, the first time is as it returns.
  void (*on_result)(const RunningNode& node) noexcept;
  // `is_computed`: autograd made the tensor, or the one that it is a view of. `is_packed`: a saved-tensor hook decides
  // whether it is really kept.
  void (*on_saved)(const c10::TensorImpl& tensor, bool is_computed, bool is_packed) noexcept;
  // The leaf has its gradient from this backward pass.
  void (*on_gradient)(const c10::TensorImpl& leaf, int pass) noexcept;
};

// Returns false, and changes nothing, if this torch does not save tensors in the way described above.
bool start_observing(const Listeners& listeners);
void stop_observing();

// The id that this thread's next node will get.
NodeId next_node();
uint64_t next_sequence_number();
std::optional<RunningNode> running_node();
// As Node::name(), which may need the GIL. It is empty for a node that Python code implements.
std::string name_of(const std::type_info& node_type);

}  // namespace inductor_mem::autograd
