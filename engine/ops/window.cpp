#include "engine/ops/window.h"

#include "base/error.h"

namespace traind {

Window Window::over(const Shape& input, const PerAxis& kernel, const PerAxis& stride, const PerAxis& padding,
                    const PerAxis& dilation) {
  Window window{.rank = input.rank() - 2};
  if (window.rank < 1 || window.rank > 3) refuse("{} must have 1 to 3 spatial axes", to_string(input));
  for (int index = 0; index < window.rank; ++index) {
    const auto pick = [&](const PerAxis& setting, int64_t least) {
      const Dims& values = setting.values;
      if ((values.rank() != 1 && values.rank() != window.rank) || std::ranges::min(values) < least) {
        refuse("{} is no window setting for {}", to_string(values), to_string(input));
      }
      return values[values.rank() == 1 ? 0 : index];
    };
    WindowAxis& axis = window.axes[3 - window.rank + index];
    axis = {input[index + 1], 0, pick(kernel, 1), pick(stride, 1), pick(padding, 0), pick(dilation, 1)};
    const int64_t slack = axis.input + 2 * axis.padding - (axis.kernel - 1) * axis.dilation - 1;
    if (slack < 0) refuse("a window of {} does not fit in {}", to_string(kernel.values), to_string(input));
    axis.output = slack / axis.stride + 1;
  }
  return window;
}

Dims Window::along(int64_t WindowAxis::* field) const {
  Dims values;
  for (const WindowAxis& axis : std::span(axes).last(rank)) values.push_back(axis.*field);
  return values;
}

Shape Window::shape(int64_t first, int64_t WindowAxis::* field, int64_t last) const {
  Shape result{first};
  for (const int64_t extent : along(field)) result.push_back(extent);
  result.push_back(last);
  return result;
}

std::string to_string(const Window& window) {
  const auto show = [&](int64_t WindowAxis::* field) { return to_string(window.along(field)); };
  return fmt::format("kernel {}, stride {}, padding {}, dilation {}", show(&WindowAxis::kernel),
                     show(&WindowAxis::stride), show(&WindowAxis::padding), show(&WindowAxis::dilation));
}

}  // namespace traind
