#include "engine/conformance/launch_check.h"

#include <cmath>
#include <map>

#include "base/error.h"
#include "engine/passes/compound.h"

namespace traind::conformance {

using reference::Array;
using reference::Arrays;

namespace {

void expect_within(const Array& found, const Array& wanted, const Array& bounds, size_t output, const OpDef& op) {
  for (size_t i = 0; i < wanted.size(); ++i) {
    const double distance = std::abs(found[i] - wanted[i]);
    if (found[i] == wanted[i] || (std::isfinite(distance) && distance <= bounds[i])) continue;
    fail(ErrorCode::kInternal, "element {} of output {} of {} is {}, not {} within {:.2g}", i, output, op.name,
         found[i], wanted[i], bounds[i]);
  }
}

// A step reads what the device stored, if that is still there. Otherwise it reads exact values, and inherits their
// bounds.
void check_steps(const Launch& launch, const Arrays& inputs, const Arrays& outputs, reference::Rounding rounding) {
  struct Known {
    Array values;
    Array errors;
  };
  const auto exactly = [](const Array& values) { return Known{values, Array(values.size())}; };
  const auto key = [](const Argument& place) { return std::tuple{place.kind, place.index, place.byte_offset}; };
  std::map<std::tuple<Argument::Kind, int, int64_t>, Known> memory;
  for (int input = 0; input < std::ssize(inputs); ++input)
    memory[key({Argument::kInput, input})] = exactly(inputs[input]);

  const std::vector<Step>& steps = launch.get<Compound>().steps;
  for (auto step = steps.begin(); step != steps.end(); ++step) {
    Arrays read;
    Arrays errors;
    for (const Argument& place : step->inputs) {
      read.push_back(memory.at(key(place)).values);
      errors.push_back(memory.at(key(place)).errors);
    }
    const Arrays exact = reference::compute(step->launch, read);
    const Arrays bounds = reference::error_bounds(step->launch, read, exact, rounding, errors);
    for (size_t output = 0; output < exact.size(); ++output) {
      const Argument& place = step->outputs[output];
      const auto overwrites = [&](const Step& later) { return std::ranges::count(later.outputs, place) > 0; };
      const bool lasts = place.kind == Argument::kOutput && std::none_of(step + 1, steps.end(), overwrites);
      if (lasts) expect_within(outputs[place.index], exact[output], bounds[output], place.index, *launch.op);
      memory[key(place)] = lasts ? exactly(outputs[place.index]) : Known{exact[output], bounds[output]};
    }
  }
}

}  // namespace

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
  if (compound_of(launch) != nullptr) return check_steps(launch, inputs, outputs, rounding);
  const Arrays exact = reference::compute(launch, inputs);
  const Arrays bounds = reference::error_bounds(launch, inputs, exact, rounding);
  for (size_t output = 0; output < exact.size(); ++output) {
    expect_within(outputs[output], exact[output], bounds[output], output, *launch.op);
  }
}

}  // namespace traind::conformance
