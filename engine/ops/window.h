#pragma once

#include "engine/tensor/type.h"

namespace traind {

// One number for all spatial axes, or one for each.
struct PerAxis {
  PerAxis(int64_t all) : values{all} {}
  PerAxis(std::initializer_list<int64_t> each) : values(each) {}
  PerAxis(const Dims& each) : values(each) {}

  Dims values;
};

// How a kernel slides along one axis.
struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  // The input position that `tap` reads for an output position; negative in the padding.
  int64_t source(int64_t position, int64_t tap) const {
    const int64_t at = position * stride + tap * dilation - padding;
    return at < input ? at : -1;
  }

  // The output position that reads an input position through `tap`; negative if there is none.
  int64_t reader(int64_t position, int64_t tap) const {
    const int64_t at = position + padding - tap * dilation;
    return at % stride == 0 && at / stride < output ? at / stride : -1;
  }
};

// The geometry that convolution and pooling share. Pixels and taps are numbered densely, width fastest.
struct Window {
  int rank;                        // The number of spatial axes: 1 to 3.
  std::array<WindowAxis, 3> axes;  // Depth, height, width. The leading ones are trivial if rank is below 3.

  // `input` is N,[[D,]H,]W,C. Refuses a kernel that does not fit.
  static Window over(const Shape& input, const PerAxis& kernel, const PerAxis& stride, const PerAxis& padding,
                     const PerAxis& dilation);

  int64_t input_pixels() const { return axes[0].input * axes[1].input * axes[2].input; }
  int64_t output_pixels() const { return axes[0].output * axes[1].output * axes[2].output; }
  int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }

  // Whether each output pixel reads just the input pixel of the same number.
  bool is_pointwise() const {
    return std::ranges::all_of(axes,
                               [](const WindowAxis& a) { return a.kernel == 1 && a.stride == 1 && a.padding == 0; });
  }

  // One field of the axes in use, such as &WindowAxis::stride.
  Dims along(int64_t WindowAxis::* field) const;
  // {first, along(field)..., last}.
  Shape shape(int64_t first, int64_t WindowAxis::* field, int64_t last) const;

  // Calls visit(tap, input pixel), in the taps' order, for each input that an output pixel reads.
  template <typename Visit>
  void for_each_source(int64_t output_pixel, Visit visit) const {
    walk<&WindowAxis::output, &WindowAxis::input, &WindowAxis::source>(output_pixel, visit);
  }

  // Calls visit(tap, output pixel), in the taps' order, for each output that reads an input pixel.
  template <typename Visit>
  void for_each_reader(int64_t input_pixel, Visit visit) const {
    walk<&WindowAxis::input, &WindowAxis::output, &WindowAxis::reader>(input_pixel, visit);
  }

 private:
  template <auto From, auto To, auto Link, typename Visit>
  void walk(int64_t pixel, Visit& visit) const {
    const auto& [depth, height, width] = axes;
    const int64_t row = pixel / width.*From;
    const std::array<int64_t, 3> at{row / height.*From, row % height.*From, pixel % width.*From};
    for (int64_t i = 0; i < depth.kernel; ++i) {
      const int64_t z = (depth.*Link)(at[0], i);
      for (int64_t j = 0; z >= 0 && j < height.kernel; ++j) {
        const int64_t y = (height.*Link)(at[1], j);
        for (int64_t k = 0; y >= 0 && k < width.kernel; ++k) {
          const int64_t x = (width.*Link)(at[2], k);
          if (x >= 0) visit((i * height.kernel + j) * width.kernel + k, (z * height.*To + y) * width.*To + x);
        }
      }
    }
  }
};

std::string to_string(const Window& window);

}  // namespace traind
