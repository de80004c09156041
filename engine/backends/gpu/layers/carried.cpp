#include "engine/backends/gpu/layers/carried.h"

#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

// Whether a pass's `view` is the product's `tensor`, with each position of the domain at its dense place.
bool is_in_order(const View& view, const Shape& domain, const View& tensor) {
  return view.dtype == tensor.dtype && view.layout.offset == tensor.layout.offset &&
         domain.count() == tensor.layout.shape.count() &&
         view.layout.strides_over(domain) == Layout::dense(domain).strides_over(domain);
}

// The index of the one argument that is `place`.
std::optional<int> only_use(const std::vector<Argument>& arguments, const Argument& place) {
  if (std::ranges::count(arguments, place) != 1) return std::nullopt;
  return static_cast<int>(std::ranges::find(arguments, place) - arguments.begin());
}

// The operand's rows must be the pass's, and nothing else may need it.
bool take_prologue(Carried& carried, const Step& pass, const Product& product) {
  if (pass.outputs.size() != 1 || pass.outputs[0].kind != Argument::kWorkspace) return false;
  const std::optional<int> input = only_use(carried.product->inputs, pass.outputs[0]);
  std::optional<PassShape> shape = PassShape::over_channels(pass.launch);
  if (!input || !shape || shape->kind != PassShape::kElementwise || shape->width != 8) return false;

  const bool is_left = *input == product.left_input;
  const auto& [matrix, depth_is_columns] = is_left ? product.left : product.right;
  const int64_t columns = depth_is_columns ? product.depth : is_left ? product.rows : product.columns;
  const Shape& domain = pass.launch.get<FusedKernel>().domain;
  const bool is_dense = matrix.type.empty() && matrix.vector == 8 && matrix.row_stride == columns;
  if (product.parts != 1 || !is_dense || domain.back() != columns ||
      !is_in_order(pass.launch.outputs[0], domain, carried.product->launch.inputs[*input])) {
    return false;
  }
  shape->batch = 4;  // The most runs that a thread loads of a slice.
  carried.prologue = {&pass, std::move(*shape), {.output = 0}};
  carried.made_input = *input;
  return true;
}

// Few threads run an epilogue, so each must keep more of its loads in flight than in a kernel of its own.
int epilogue_batch(const Launch& pass, const PassShape& shape, int held) {
  constexpr int64_t kBytesInFlight = 192;
  int64_t row_bytes = 0;
  for (int input = 0; input < std::ssize(pass.inputs); ++input) {
    if (input == held || !shape.rows.moves(input)) continue;
    row_bytes += shape.accesses[input].count * size_of(pass.inputs[input].dtype);
  }
  if (row_bytes == 0 || 2 * row_bytes > kBytesInFlight) return 1;
  return 4 * row_bytes > kBytesInFlight ? 2 : 4;
}

// The result's columns must be the pass's channels.
bool take_epilogue(Carried& carried, const Step& pass, const Product& product) {
  const Argument& place = carried.product->outputs[0];
  const View& result = carried.product->launch.outputs[0];
  const Shape& domain = pass.launch.get<FusedKernel>().domain;
  const std::optional<int> input = only_use(pass.inputs, place);
  std::optional<PassShape> shape = PassShape::over_channels(pass.launch);
  if (!input || !shape || domain.back() != product.columns || result.layout.shape.back() != product.columns ||
      result.layout.offset % shape->width != 0 || !is_in_order(pass.launch.inputs[*input], domain, result)) {
    return false;
  }
  // Of the products with several parts, only the phases of an input gradient have their rows in the samples' order.
  const bool is_by_sample = !product.result.type.empty() && result.layout.shape[0] % shape->samples == 0;
  if (shape->samples > 1 && !(product.result.type.empty() ? product.parts == 1 : is_by_sample)) return false;
  if (carried.prologue && std::ranges::count(pass.inputs, carried.prologue->step->outputs[0]) > 0) return false;

  shape->batch = epilogue_batch(pass.launch, *shape, *input);
  carried.epilogue = {&pass, std::move(*shape), {.input = input}};
  carried.stores_product = place.kind != Argument::kWorkspace && std::ranges::count(pass.outputs, place) == 0;
  return true;
}

}  // namespace

const Step* product_step(const Launch& launch) {
  const Compound* const compound = compound_of(launch);
  if (compound == nullptr || is_only_passes(launch)) return nullptr;
  return &*std::ranges::find_if(compound->steps, [](const Step& step) { return step.launch.op != &kFused; });
}

std::optional<Carried> passes_to_carry(const Compound& compound, const Step& step, const Product& product) {
  Carried carried{&compound, &step};
  for (const Step& pass : compound.steps) {
    const bool is_taken = &pass == &step || (&pass + 1 == &step && take_prologue(carried, pass, product)) ||
                          (&pass == &step + 1 && take_epilogue(carried, pass, product));
    if (!is_taken) return std::nullopt;
  }
  return carried;
}

}  // namespace traind::gpu
