#pragma once

// A convolution's pixels, sorted by the taps that reach them. Within a region the convolution is a plain matrix product
// with no padding, and none of the holes that a stride leaves in the input's gradient.

#include <array>
#include <vector>

#include "engine/backends/cpu/products/gemm.h"
#include "engine/backends/cpu/threads.h"
#include "engine/ops/window.h"

namespace traind::cpu {

// Which tensor's pixels are sorted into regions. Those are the "own" pixels, and their taps reach the "linked" pixels.
enum class Side { kOutput, kInput };

// A channels-last tensor.
struct Pixels {
  const float* data;
  int64_t sample_stride;
  int64_t channels;
};

// A set of pixels that the same taps reach. Its rows are its pixels in every sample, in memory order.
class Region {
 public:
  struct Link {
    int64_t tap;
    int64_t distance;  // In pixels, from what the first link reaches.
  };

  static std::vector<Region> all(const Window& window, Side side, int64_t batch);

  int64_t rows() const { return batch_ * pixels_; }
  const std::vector<Link>& links() const { return links_; }

  // Locate the own pixels of `rows`, and the pixels that their first links reach. `offsets` needs room for one entry a
  // row, and the result may point into it.
  Rows own(Range rows, const Pixels& tensor, int64_t* offsets) const { return locate(own_, rows, tensor, offsets); }
  Rows linked(Range rows, const Pixels& tensor, int64_t* offsets) const {
    return locate(linked_, rows, tensor, offsets);
  }

 private:
  using Box = std::array<std::vector<int64_t>, 3>;  // By axis: what each position adds to a pixel's number.

  Rows locate(const Box& box, Range rows, const Pixels& tensor, int64_t* offsets) const;

  int64_t batch_ = 0;
  int64_t pixels_ = 0;
  Box own_;
  Box linked_;
  std::vector<Link> links_;
};

// How many pairs of an output pixel and a tap read something other than padding.
int64_t count_links(const Window& window);

// The taps that read something other than padding for some pixel. A 3x3 kernel on a 1x1 image has one.
std::vector<int64_t> live_taps(const Window& window);

}  // namespace traind::cpu
