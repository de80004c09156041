#pragma once

// Builds the source of a hand-written kernel: sizes, constants and type aliases, and the files of kernels/ that use
// them.

#include <functional>

#include "engine/backends/gpu/recipe.h"
#include "engine/backends/gpu/sizes.h"
#include "engine/ops/window.h"

namespace traind::gpu {

using Box = std::array<int64_t, 3>;  // Depth, height, width.

// Applies `of`, a field or a function of a WindowAxis, to each axis.
template <typename Of>
Box box_of(const Window& window, Of of) {
  return {std::invoke(of, window.axes[0]), std::invoke(of, window.axes[1]), std::invoke(of, window.axes[2])};
}

constexpr int64_t volume(const Box& box) { return box[0] * box[1] * box[2]; }

class Source {
 public:
  // Starts with T, the type of the launch's first input; Index, wide enough for all its tensors; and access.cuh and
  // window.cuh.
  explicit Source(const Launch& launch);

  // These methods add run-time members to the kernel's Sizes, for values that grow with a tensor. All of the kernel's
  // code can use a member, even code that was added before it.
  Source& index(std::string_view name, int64_t value);
  Source& indices(std::string_view name, Sizes::Fields fields);
  Source& radix(std::string_view name, int64_t value);
  Source& real(std::string_view name, double value);
  Source& image(std::string_view name, int rank, const Box& extents);

  // A member that holds `other`, whose struct `type` is among the `definitions`.
  Source& nest(std::string_view definitions, std::string_view type, std::string_view name, const Sizes& other);

  // These methods add compile-time constants, so each distinct value is another kernel to compile.
  Source& number(std::string_view name, int64_t value);
  Source& flag(std::string_view name, bool value);
  Source& type(std::string_view name, std::string_view definition);
  Source& box(std::string_view name, const Box& values);

  // The images `input` and `output`, and the boxes Taps, Stride, Padding and Dilation.
  Source& window(const Window& window);

  Source& code(std::string_view text);

  // Dispatches a one-dimensional grid, as the limit of the first axis is far above those of the others.
  Dispatch dispatch(int64_t blocks, int threads, std::vector<Argument> arguments) const;

 private:
  std::string head_;
  Sizes sizes_;
  std::string text_;
};

constexpr Argument input(int index) { return {Argument::kInput, index}; }
constexpr Argument output(int index) { return {Argument::kOutput, index}; }
constexpr Argument kWorkspace{Argument::kWorkspace};

// The largest vector width in elements, a power of two within 16 bytes, that divides all `counts`.
int widest_vector(DType dtype, std::initializer_list<int64_t> counts);

// widest_vector() for accesses along the channels of all the launch's tensors but `skipped`. They must be dense.
int channel_vector(const Launch& launch, int64_t channels, const View* skipped = nullptr);

// The recipe for a kernel whose arguments are the launch's two inputs and an array of Sum, with a result for each of
// its splits. With one split that array is the output. Otherwise it is the workspace, and a second kernel adds it up.
class SplitResult {
 public:
  SplitResult(const Launch& launch, int64_t splits) : launch_(launch), splits_(splits) {}

  std::string_view type() const { return splits_ > 1 ? "float" : "T"; }

  Recipe recipe(const Source& source, int64_t blocks_per_split, int threads) const;

 private:
  const Launch& launch_;
  int64_t splits_;
};

}  // namespace traind::gpu
