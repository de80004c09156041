#pragma once

#include "engine/backends/reference/error_bounds.h"
#include "engine/runtime/backend.h"

namespace traind::conformance {

// The elements of each view, which begins at its address on the device.
reference::Arrays download(Backend& backend, const std::vector<View>& views, const std::vector<std::byte*>& addresses);

// Throws an Error that names the first element of `outputs` that is beyond its error_bounds().
void check_launch(const Launch& launch, const reference::Arrays& inputs, const reference::Arrays& outputs,
                  reference::Rounding rounding);

}  // namespace traind::conformance
