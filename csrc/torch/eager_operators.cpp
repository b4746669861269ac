#include "torch/eager_operators.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "python/stack_reader.h"
#include "torch/attention_facts.h"
#include "torch/autograd_observer.h"
#include "torch/operator_values.h"
#include "torch/process.h"
#include "torch/tensors.h"

namespace inductor_mem::eager_operators {
namespace {

constexpr uint64_t kLargeBytes = 256 << 10;
// Together these bound the cost of a job whose shapes never settle, at well under a second.
constexpr int64_t kMostOperators = 1 << 17;
constexpr uint64_t kMostShapes = 16;  // beyond these, only inputs larger than any before are watched
constexpr uint64_t kWatchedCalls = 2;

struct Run {
  std::atomic<int64_t> operators_left = 0;
  std::atomic<uint64_t> watched_shapes = 0;
  std::atomic<void (*)()> on_update = nullptr;
  SharedCache<12> watched_calls;   // by the shapes of their inputs
  SharedCache<10> largest_inputs;  // by context
  SharedCache<14> learnt;          // by site and size
  SharedCache<12> convolutions;    // by the shapes of their inputs
};

Lasting<Run> the_run;
Run& run() { return the_run.value; }

struct Block {
  uint64_t address;
  LabelIds::Operation operation;
  bool is_eager;
  bool is_result = false;  // of any operator, which a library's workspace is not
  bool is_from_weights = false;
};

struct Operator : at::ObserverContext {
  Operator* outer = nullptr;
  Operator* outermost = this;
  std::vector<Block> blocks;  // only the outermost has them
  size_t first_block = 0;
  bool has_allocated = false;
  std::vector<uint64_t> inputs;  // their addresses
  uint64_t input_bytes = 0, input_shapes = 1;
  std::optional<MathAttention> attention;
};

// Plain data, since blocks are still freed and made while a thread's other thread-locals are being destroyed.
struct Watch {
  Operator* running;
  uint64_t input_shapes, input_bytes;
  bool has_unwatched_shapes;
  std::array<uint64_t, 8> from_weights;  // the addresses of the latest blocks that were computed from weights alone
};
thread_local Watch watch{};

uint64_t key_of(const LabelIds::Operation& operation) { return mix(mix(1, operation.site), operation.size); }

uint64_t with_shape(uint64_t hash, const c10::TensorImpl& tensor) {
  for (const int64_t size : tensor.sizes()) hash = mix(hash, size);
  return mix(hash, tensor.itemsize());
}

std::string dotted(std::string name) {
  if (const size_t place = name.find("::"); place != std::string::npos) name.replace(place, 2, ".");
  return name;
}

bool is_from_weights(const Operator& made_by, std::string_view name, uint64_t size) {
  // These read only their input's shape. What is many times its input is a broadcast, as over the batch.
  if (name.ends_with("_like") || name.starts_with("aten::new_") || size > 8 * made_by.input_bytes) return false;
  return std::ranges::all_of(made_by.inputs, [](uint64_t address) {
    const auto block = address == 0 ? std::nullopt : ledger().find(address);
    return block && (block->claim.rank == Ledger::Rank::kState || std::ranges::count(watch.from_weights, address));
  });
}

// An outer operator ends later, so a block gets the name and the shape that are nearest to the user's code.
void take_result(Operator& made_by, const char* name, const c10::TensorImpl& tensor) {
  if (!tensors::has_plain_shape(tensor) || tensors::storage_address(tensor) == 0) return;
  const auto own = std::span(made_by.outermost->blocks).subspan(made_by.first_block);
  const auto block = std::ranges::find(own.rbegin(), own.rend(), tensors::storage_address(tensor), &Block::address);
  if (block == own.rend()) return;
  LabelIds::Operation& operation = block->operation;
  block->is_result = true;
  operation.name = dotted(name);
  if (tensor.numel() * tensor.itemsize() == operation.size) {
    operation.shape = tensor.sizes().vec();
    operation.dtype = c10::getDtypeNames(tensor.dtype().toScalarType()).first;
  }
  block->is_from_weights = is_from_weights(made_by, name, operation.size);
  std::ranges::replace(watch.from_weights, block->address, 0);
  if (block->is_from_weights) {
    std::shift_right(watch.from_weights.begin(), watch.from_weights.end(), 1);
    watch.from_weights[0] = block->address;
  }
}

// cuDNN tries its algorithms when it first meets a convolution, in a workspace that fits the greediest of them. So the
// workspaces of a first call are candidates, and those that a later call takes too are no search.
void note_workspaces(const Operator& convolution, const char* name, std::span<Block> blocks) {
  const uint64_t key = mix(convolution.input_shapes, std::hash<std::string_view>{}(name));
  const bool is_first = !run().convolutions.find(key);
  run().convolutions.put(key, 1);
  for (Block& each : blocks) {
    if (!each.is_result)
      each.operation.facts = {is_first ? "first_workspace" : "workspace"};
    else if (!is_first)
      each.operation.facts.emplace_back("repeated");
  }
}

void publish(const Operator& outermost, const std::string& name) {
  for (Block block : outermost.blocks) {
    LabelIds::Operation& operation = block.operation;
    // Until Python has named a new model, its weights are not known as such. The next call is watched too.
    const bool is_too_early = stack_reader::has_unnamed() && block.is_result;
    if ((is_too_early || !block.is_eager) && operation.facts.empty()) continue;
    if (block.is_from_weights) operation.facts.emplace_back("from_weights");
    operation.name = operation.name.empty() || operation.name == name ? name : operation.name + " in " + name;
    run().learnt.put(key_of(operation), 1);
    label_ids().add_operation(std::move(operation));
  }
  if (label_ids().has_new_labels()) run().on_update.load()();
}

// An operation with facts and no name tells how a block was used, and not how it was made.
void note_use(const c10::TensorImpl& tensor, const char* fact) {
  const uint64_t address = tensors::storage_address(tensor);
  const auto block = address == 0 ? std::nullopt : ledger().find(address);
  if (!block || block->size < kLargeBytes || block->origin.label.site == 0) return;
  LabelIds::Operation use{block->origin.label.site, block->size};
  use.facts = {fact};
  label_ids().add_operation(std::move(use));
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call);

at::CallbackHandle own_callback() {
  for (const auto& each : at::get_record_function_tls_().sorted_tls_callbacks_) {
    if (each.callback_.start() == before_operator) return each.handle_;
  }
  return 0;
}

void after_operator(const at::RecordFunction& call, at::ObserverContext* context) try {
  auto* const ended = static_cast<Operator*>(context);
  if (ended == nullptr) return;
  // Operators end out of order only if coroutines switch within them, and then nothing of them can be trusted.
  if (std::exchange(watch.running, nullptr) != ended) return;
  watch.running = ended->outer;
  if (ended->outer == nullptr && ended->has_allocated) --run().operators_left;
  const auto blocks = std::span(ended->outermost->blocks).subspan(ended->first_block);
  if (blocks.empty()) return;
  const std::string_view name = call.name();
  for (const c10::IValue& output : call.outputs()) {
    for_each_tensor(output, [&](const c10::TensorImpl& tensor) { take_result(*ended, call.name(), tensor); });
  }
  if (ended->attention) {
    for (Block& each : blocks) {
      if (ended->attention->is_score_matrix(each.operation)) each.operation.facts = ended->attention->facts;
    }
  }
  const bool is_convolution = name == "aten::convolution" || name == "aten::convolution_backward";
  if (is_convolution && at::globalContext().benchmarkCuDNN()) note_workspaces(*ended, call.name(), blocks);
  if (ended->outer == nullptr) publish(*ended, dotted(call.name()));
} catch (const std::bad_alloc&) {
}

// Autograd's threads get the callback with the rest of the caller's state, and each node restores what it found.
void set_watching(bool is_wanted) {
  const at::CallbackHandle handle = own_callback();
  if (is_wanted == (handle != 0) || autograd::running_node()) return;
  if (!is_wanted) return at::removeCallback(handle);
  at::RecordFunctionCallback callback(before_operator, after_operator);
  at::addThreadLocalCallback(callback.needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION}));
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) try {
  if (run().operators_left <= 0) {
    watch.has_unwatched_shapes = true;
    set_watching(false);
    return nullptr;
  }
  if (!call.operator_name()) return nullptr;  // autograd's nodes and compiled graphs are recorded in this scope too
  auto begun = std::make_unique<Operator>();
  if ((begun->outer = watch.running) != nullptr) begun->outermost = begun->outer->outermost;
  begun->first_block = begun->outermost->blocks.size();
  for (const c10::IValue& input : call.inputs()) {
    for_each_tensor(input, [&](const c10::TensorImpl& tensor) {
      if (!tensors::has_plain_shape(tensor)) return begun->inputs.push_back(0);
      if (tensor.dim() == 0) return;  // a Python number arrives as such a tensor
      begun->inputs.push_back(tensors::storage_address(tensor));
      begun->input_bytes += tensor.numel() * tensor.itemsize();
      begun->input_shapes = with_shape(begun->input_shapes, tensor);
    });
  }
  if (std::string_view(call.name()) == "aten::_scaled_dot_product_attention_math") {
    begun->attention = MathAttention::of(call.inputs());
  }
  if (is_unlike_attention(call.name(), call.inputs(), begun->outer == nullptr)) {
    note_use(*call.inputs()[0].toTensor().unsafeGetTensorImpl(), "unlike_attention");
  }
  watch.running = begun.get();
  return begun;
} catch (const std::bad_alloc&) {
  return nullptr;
}

bool is_worth_watching(uint32_t context, uint64_t input_bytes) {
  const auto largest = run().largest_inputs.find(mix(1, context));
  const bool is_largest = !largest || input_bytes > *largest;  // and so likely to set the peak
  if (is_largest) run().largest_inputs.put(mix(1, context), input_bytes);
  return is_largest || run().watched_shapes++ < kMostShapes || at::globalContext().benchmarkCuDNN();
}

}  // namespace

void start(void (*on_update)()) {
  Run& fresh = run();
  fresh.watched_calls.clear();
  fresh.largest_inputs.clear();
  fresh.learnt.clear();
  fresh.convolutions.clear();
  label_ids().forget_operations();
  fresh.on_update = on_update;
  fresh.watched_shapes = 0;
  fresh.operators_left = kMostOperators;
  meet_thread();
}

void stop() {
  run().operators_left = 0;  // other threads notice at their next operator
  set_watching(false);
}

void meet_thread() {
  watch.has_unwatched_shapes = run().operators_left <= 0;
  set_watching(!watch.has_unwatched_shapes);
}

void add_input(const c10::TensorImpl& tensor) {
  if (!tensors::has_plain_shape(tensor)) return;
  watch.input_shapes = with_shape(watch.input_shapes, tensor);
  watch.input_bytes += tensor.numel() * tensor.itemsize();
}

void begin_call(uint32_t context, bool is_outermost) {
  const uint64_t shapes = std::exchange(watch.input_shapes, 0), input_bytes = std::exchange(watch.input_bytes, 0);
  if (!is_outermost) return;
  const uint64_t key = mix(mix(shapes, context), c10::GradMode::is_enabled());
  const uint64_t calls = run().watched_calls.find(key).value_or(0);
  const bool is_watched =
      calls < kWatchedCalls && run().operators_left > 0 && (calls > 0 || is_worth_watching(context, input_bytes));
  if (is_watched) run().watched_calls.put(key, calls + 1);
  watch.has_unwatched_shapes = !is_watched && calls == 0;
  watch.from_weights = {};
  set_watching(is_watched);
}

void after_allocation(uint64_t address, uint64_t size, const Origin& origin) {
  if (Operator* const running = watch.running) {
    running->outermost->has_allocated = true;
    std::ranges::replace(watch.from_weights, address, 0);
    if (size < kLargeBytes || origin.label.site == 0) return;
    running->outermost->blocks.push_back({address, {origin.label.site, size}, origin.is_eager});
  } else if (watch.has_unwatched_shapes && size >= kLargeBytes) {
    // 2 rows of 512 take as many bytes as 4 of 256. An operation without a shape tells the reader to give none.
    const LabelIds::Operation unseen{origin.label.site, size};
    if (!run().learnt.find(key_of(unseen))) return;
    run().learnt.erase(key_of(unseen));
    label_ids().add_operation(unseen);
  }
}

}  // namespace inductor_mem::eager_operators
