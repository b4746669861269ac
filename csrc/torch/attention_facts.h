// What about a call of attention can keep it from the fused kernels. analysis/advice/attention.py knows which of these
// facts matter on which device.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "core/label_ids.h"
#include "torch/tensors.h"

namespace inductor_mem {

struct MathAttention {
  std::vector<std::string> facts;
  int64_t queries = 0, keys = 0;

  // From the arguments of aten::_scaled_dot_product_attention_math.
  static std::optional<MathAttention> of(c10::ArrayRef<const c10::IValue> arguments) {
    if (arguments.size() < 5 || !arguments[4].isDouble()) return std::nullopt;
    for (const c10::IValue& each : arguments.slice(0, 3)) {
      if (!each.isTensor() || !has_plain_sizes(*each.toTensor().unsafeGetTensorImpl())) return std::nullopt;
    }
    const at::Tensor &query = arguments[0].toTensor(), &key = arguments[1].toTensor(), &value = arguments[2].toTensor();
    const bool has_mask = arguments[3].isTensor() && arguments[3].toTensor().defined();
    const bool is_4d = query.dim() == 4 && key.dim() == 4 && value.dim() == 4;
    const bool is_half = query.element_size() == 2;
    const at::Context& settings = at::globalContext();

    MathAttention found{{}, query.size(-2), key.size(-2)};
    const auto note = [&](const char* fact, bool holds) {
      if (holds) found.facts.emplace_back(fact);
    };
    note("math_attention", true);
    note("switched_off",
         !settings.userEnabledFlashSDP() || (query.is_cuda() && !settings.userEnabledMemEfficientSDP()));
    note("not_4d", !is_4d);
    note("strided", query.stride(-1) != 1 || key.stride(-1) != 1 || value.stride(-1) != 1);
    note("broadcast", is_4d && query.size(0) != key.size(0));
    note("grouped", is_4d && query.size(1) != key.size(1) && (has_mask || !is_half));
    note("float64", query.scalar_type() == at::kDouble);
    note("odd_head_size", query.size(-1) * query.element_size() % 16 != 0);
    note("unequal_head_sizes", query.size(-1) != value.size(-1));
    note("dropout", arguments[4].toDouble() > 0);
    note("mask_gradient", has_mask && arguments[3].toTensor().requires_grad());
    return found;
  }

  // A request that failed has only its size.
  bool is_score_matrix(const LabelIds::Operation& block) const {
    if (block.dtype.empty()) return queries * keys > 0 && block.size % (queries * keys) == 0;
    const std::vector<int64_t>& shape = block.shape;
    return shape.size() >= 2 && shape.end()[-2] == queries && shape.back() == keys;
  }

 private:
  static bool has_plain_sizes(const c10::TensorImpl& tensor) {
    return tensors::has_plain_shape(tensor) && tensor.layout() == c10::kStrided && tensor.dim() >= 2;
  }
};

// Whether this operator does to square matrices what no fused kernel does to its scores, although its result looks
// the same: a softmax over another dimension, or most changes in place.
inline bool is_unlike_attention(std::string_view name, c10::ArrayRef<const c10::IValue> arguments, bool is_outermost) {
  constexpr std::string_view kFused[] = {"aten::mul_", "aten::div_", "aten::add_", "aten::masked_fill_",
                                         "aten::dropout_"};
  if (arguments.empty() || !arguments[0].isTensor() || !arguments[0].toTensor().defined()) return false;
  const c10::TensorImpl& input = *arguments[0].toTensor().unsafeGetTensorImpl();
  if (!tensors::has_plain_shape(input) || input.dim() < 2 || input.size(-1) != input.size(-2)) return false;
  if (name == "aten::_softmax") return arguments[1].toInt() != -1 && arguments[1].toInt() != input.dim() - 1;
  return is_outermost && name.ends_with('_') && std::ranges::count(kFused, name) == 0;
}

}  // namespace inductor_mem
