#pragma once

// The two passes of resizing, over rows of packed RGB. Like Pillow's, each rounds its result to whole levels.

#include <cstdint>
#include <span>
#include <vector>

#include "engine/data/transform.h"

namespace traind {

// The bytes past the end of a row that the passes may read or write.
inline constexpr int64_t kRowSlack = 32;

// Fixed point, with weights of 16 bits, is about twice as quick. It rounds a few results to the other level.
enum class Arithmetic { kFloat, kFixedPoint };

// For each output along one axis, the inputs that it is a weighted sum of.
struct Filter {
  Filter(Interpolation interpolation, Interval crop, int64_t inputs, int64_t outputs, Arithmetic arithmetic);

  int64_t outputs() const { return std::ssize(firsts); }
  void reverse_outputs();

  // The inputs that any output needs. `firsts` count from `begin`.
  int64_t begin = 0;
  int64_t end = 0;
  std::vector<int32_t> firsts;
  std::vector<int32_t> counts;
  // `taps` for each output, padded with zeros. `taps` is even.
  std::vector<float> weights;
  int64_t taps = 0;
  // The same in fixed point, if the filter is. An output's add up to 1 << `precision`.
  std::vector<int16_t> fixed_weights;
  int precision = 0;
};

// Applies a filter along rows.
class RowResampler {
 public:
  // The filter must outlive this.
  explicit RowResampler(const Filter& filter);

  // `row` has the filter's inputs from `begin` to `end`, and needs no slack.
  void resample(std::span<const uint8_t> row, uint8_t* out);

 private:
  const Filter& filter_;
  // The filter's `firsts` in bytes, and its weights in the order in which vectors take them.
  std::vector<int32_t> offsets_;
  std::vector<int32_t> words_;
  std::vector<uint8_t> padded_row_;
};

// Writes `bytes` of one output of a filter across rows. `rows` has its inputs, and one more if they are an odd number.
void resample_down(const Filter& filter, int64_t output, const uint8_t* const* rows, int64_t bytes, uint8_t* out);

}  // namespace traind
