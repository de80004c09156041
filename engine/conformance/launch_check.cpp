#include "engine/conformance/launch_check.h"

#include <cmath>

#include "base/error.h"

namespace traind::conformance {

using reference::Arrays;

Arrays download(Backend& backend, const std::vector<View>& views, const std::vector<std::byte*>& addresses) {
  Arrays arrays;
  for (const View& view : views) {
    const Shape& shape = view.layout.shape;
    const int64_t last = reference::offset_of(shape.count() - 1, shape, view.layout.strides);
    std::vector<std::byte> bytes((last + 1) * size_of(view.dtype));
    backend.download(addresses[arrays.size()], bytes);
    arrays.push_back(reference::load(view, bytes.data()));
  }
  return arrays;
}

void check_launch(const Launch& launch, const Arrays& inputs, const Arrays& outputs, reference::Rounding rounding) {
  const Arrays exact = reference::compute(launch, inputs);
  const Arrays bounds = reference::error_bounds(launch, inputs, exact, rounding);
  for (size_t output = 0; output < exact.size(); ++output) {
    for (size_t i = 0; i < exact[output].size(); ++i) {
      const double found = outputs[output][i];
      const double wanted = exact[output][i];
      if (found == wanted || (std::isfinite(found - wanted) && std::abs(found - wanted) <= bounds[output][i])) continue;
      fail(ErrorCode::kInternal, "element {} of output {} of {} is {}, not {} within {:.2g}", i, output,
           launch.op->name, found, wanted, bounds[output][i]);
    }
  }
}

}  // namespace traind::conformance
