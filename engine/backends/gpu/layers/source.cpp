#include "engine/backends/gpu/layers/source.h"

#include <bit>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "embedded/access.h"
#include "embedded/sum_splits.h"
#include "embedded/window.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

// Half of what 32 bits hold: kernels also compute the offsets of padding and of the overhang of tiles.
constexpr int64_t kNarrowIndexLimit = int64_t{1} << 30;

bool needs_wide_index(const View& view) {
  const auto& [shape, strides, offset] = view.layout;
  int64_t last = 0;
  for (int axis = 0; axis < shape.rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return std::max(last, shape.count() - 1) >= kNarrowIndexLimit;
}

}  // namespace

Source::Source(const Launch& launch) {
  const DType dtype = launch.inputs[0].dtype;
  if (dtype != DType::kF32 && dtype != DType::kBF16 && dtype != DType::kF16) {
    fail(ErrorCode::kUnimplemented, "a GPU runs {} in f32, bf16 or f16, not {}", launch.op->name, to_string(dtype));
  }
  const bool is_wide =
      std::ranges::any_of(launch.inputs, needs_wide_index) || std::ranges::any_of(launch.outputs, needs_wide_index);
  type("T", dtype == DType::kF32 ? "float" : to_string(dtype));
  type("Index", is_wide ? "i64" : "i32");
  code(embedded::access).code(embedded::window);
  head_ = std::exchange(text_, {});
}

Source& Source::index(std::string_view name, int64_t value) {
  sizes_.index(name, value);
  return *this;
}

Source& Source::indices(std::string_view name, Sizes::Fields fields) {
  sizes_.indices(name, fields);
  return *this;
}

Source& Source::radix(std::string_view name, int64_t value) {
  sizes_.radix(name, value);
  return *this;
}

Source& Source::real(std::string_view name, double value) {
  sizes_.real(name, static_cast<float>(value));
  return *this;
}

Source& Source::image(std::string_view name, int rank, const Box& extents) {
  sizes_.radices(fmt::format("Image<{}>", rank), name, extents);
  return *this;
}

Source& Source::nest(std::string_view definitions, std::string_view type, std::string_view name, const Sizes& other) {
  head_ += definitions;
  sizes_.nest(type, name, other);
  return *this;
}

Source& Source::number(std::string_view name, int64_t value) {
  return code(fmt::format("constexpr int {} = {};\n", name, value));
}

Source& Source::flag(std::string_view name, bool value) {
  return code(fmt::format("constexpr bool {} = {};\n", name, value));
}

Source& Source::type(std::string_view name, std::string_view definition) {
  return code(fmt::format("using {} = {};\n", name, definition));
}

Source& Source::box(std::string_view name, const Box& values) {
  return type(name, fmt::format("Box<{}, {}, {}>", values[0], values[1], values[2]));
}

Source& Source::window(const Window& window) {
  return image("input", window.rank, box_of(window, &WindowAxis::input))
      .image("output", window.rank, box_of(window, &WindowAxis::output))
      .box("Taps", box_of(window, &WindowAxis::kernel))
      .box("Stride", box_of(window, &WindowAxis::stride))
      .box("Padding", box_of(window, &WindowAxis::padding))
      .box("Dilation", box_of(window, &WindowAxis::dilation));
}

Source& Source::code(std::string_view text) {
  text_ += text;
  return *this;
}

Dispatch Source::dispatch(int64_t blocks, int threads, std::vector<Argument> arguments) const {
  // HIP's limit, which is stricter than CUDA's.
  constexpr int64_t kMostThreads = std::numeric_limits<uint32_t>::max();
  if (blocks * threads > kMostThreads) {
    refuse("a layer needs {} GPU threads, and the limit is {}; use a smaller batch", blocks * threads, kMostThreads);
  }
  return {head_ + sizes_.definition() + text_,
          {{static_cast<uint32_t>(blocks), 1, 1}, static_cast<uint32_t>(threads)},
          std::move(arguments),
          sizes_.words()};
}

int widest_vector(DType dtype, std::initializer_list<int64_t> counts) {
  int64_t vector = 16 / size_of(dtype);
  for (const int64_t count : counts) vector = std::gcd(vector, count);
  return static_cast<int>(vector);
}

int channel_vector(const Launch& launch, int64_t channels, const View* skipped) {
  for (const std::vector<View>* views : {&launch.inputs, &launch.outputs}) {
    for (const View& view : *views) {
      if (&view != skipped) channels = std::gcd(channels, view.layout.offset);
    }
  }
  return widest_vector(launch.inputs[0].dtype, {channels});
}

Recipe SplitResult::recipe(const Source& source, int64_t blocks_per_split, int threads) const {
  const Argument sums = splits_ > 1 ? kWorkspace : output(0);
  Recipe recipe{{source.dispatch(blocks_per_split * splits_, threads, {input(0), input(1), sums})}};
  if (splits_ == 1) return recipe;

  constexpr int kThreads = 256;
  const Layout& total = launch_.outputs[0].layout;
  const int64_t count = total.shape.count();
  const int vector = widest_vector(DType::kF32, {count, total.offset});
  // A thread adds at least 4 splits, and a team reads at least 8 neighbouring vectors.
  const int64_t teams = std::bit_floor<uint64_t>(std::clamp<int64_t>(splits_ / 4, 1, kThreads / 8));
  Source sum(launch_);
  sum.index("count", count)
      .index("splits", splits_)
      .radix("team_size", kThreads / teams)
      .index("teams", teams)
      .number("kVector", vector);
  sum.number("kThreads", kThreads).code(embedded::sum_splits);
  recipe.dispatches.push_back(sum.dispatch(ceil_div(count / vector, kThreads / teams), kThreads, {sums, output(0)}));
  recipe.workspace_bytes = splits_ * count * size_of(DType::kF32);
  return recipe;
}

}  // namespace traind::gpu
