#include <fmt/format.h>

#include "base/error.h"
#include "engine/models/families.h"
#include "engine/nn/layers.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"
#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

constexpr int kMaxLevels = 12;

struct Level {
  int64_t filters;
  Dims stride;
  Dims kernel;
  bool has_batch_norms;
};

using Levels = std::vector<Level>;

Dims sides_of(Value samples) { return Dims(std::span(samples.shape().begin() + 1, samples.shape().end() - 1)); }

void check_rows(std::string_view field, const std::vector<Dims>& rows, size_t levels, int axes) {
  if (!rows.empty() && rows.size() != levels) {
    refuse("model.{} has {} levels, and model.filters has {}", field, rows.size(), levels);
  }
  for (const Dims& row : rows) {
    if (row.rank() != axes) refuse("model.{} has {}, and the samples have {} axes", field, to_string(row), axes);
  }
}

// Without strides, each level after the first halves every side.
Levels levels_of(const ModelOptions& options, const Dims& sides) {
  const std::vector<int64_t>& filters = options.filters;
  if (filters.size() > kMaxLevels || std::ranges::min(filters) < 1) {
    refuse("model.filters must be 1 to {} positive numbers, not {}", kMaxLevels, fmt::join(filters, ", "));
  }
  check_rows("strides", options.strides, filters.size(), sides.rank());
  check_rows("kernels", options.kernels, filters.size(), sides.rank());
  Levels levels;
  for (size_t index = 0; index < filters.size(); ++index) {
    levels.push_back({filters[index],
                      options.strides.empty() ? Dims::filled(sides.rank(), index == 0 ? 1 : 2) : options.strides[index],
                      options.kernels.empty() ? Dims::filled(sides.rank(), 3) : options.kernels[index],
                      options.norm == "batch"});
  }
  if (levels[0].stride.count() != 1) refuse("model.strides must start with ones, as the first level keeps the size");
  return levels;
}

void check_sides(std::string_view name, const Dims& sides, const Levels& levels) {
  Dims factors = Dims::filled(sides.rank(), 1);
  Dims fitting = sides;
  for (int axis = 0; axis < sides.rank(); ++axis) {
    for (const Level& level : levels) factors[axis] *= level.stride[axis];
    fitting[axis] = round_up(sides[axis], factors[axis]);
  }
  const int64_t most = std::ranges::max(factors);
  if (fitting != sides && std::ranges::min(factors) != most) {
    refuse("{} with these strides needs sides that are multiples of {}, not {}; use a shape such as {}", name,
           fmt::join(factors, "x"), fmt::join(sides, "x"), to_string(fitting));
  }
  if (fitting != sides) {
    refuse(
        "{} with {} levels of filters needs sides that are multiples of {}, not {}; use a size such as {}, or fewer "
        "filters",
        name, levels.size(), most, fmt::join(sides, "x"), std::max(std::ranges::max(fitting), 2 * most));
  }
  if (sides == factors) {
    refuse(
        "{} with {} levels of filters shrinks {} to one voxel, which has no variance; use a size of at least {}, or "
        "fewer filters",
        name, levels.size(), fmt::join(sides, "x"), 2 * most);
  }
}

Value conv_unit(const Scope& scope, int number, Value x, const Level& level, const PerAxis& stride = 1) {
  x = conv(scope / fmt::format("conv{}", number), x,
           {.out = level.filters, .kernel = level.kernel, .stride = stride, .init = WeightInit::kPyTorch});
  const Scope norm = scope / fmt::format("norm{}", number);
  return relu(level.has_batch_norms ? batch_norm(norm, x) : instance_norm(norm, x));
}

Value conv_pair(const Scope& scope, Value x, const Level& level, const PerAxis& stride = 1) {
  return conv_unit(scope, 2, conv_unit(scope, 1, x, level, stride), level);
}

Value logits_of(const Scope& head, Value x, int64_t classes) {
  return conv(head, x, {.out = classes, .kernel = 1, .bias = true, .init = WeightInit::kPyTorch});
}

// Gives each level's features, from the finest.
Values encode(const Scope& root, Value x, const Levels& levels) {
  Values skips{conv_pair(root / "down" / 0, x, levels[0])};
  for (int index = 1; index < std::ssize(levels); ++index) {
    const Level& level = levels[index];
    skips.push_back(conv_pair((root / "down" / index).as_next_layer(), skips.back(), level, level.stride));
  }
  return skips;
}

// A classifier's first features have half the input's size, so one convolution gives the level above them.
Values encode_with_backbone(const Scope& root, Value x, const Levels& levels, std::string_view backbone) {
  Values skips{conv_unit(root / "down" / 0, 1, x, levels[0])};
  const Values features = backbone_stages(root, x, backbone);
  skips.insert(skips.end(), features.begin(), features.end());
  return skips;
}

Value decode(const Scope& root, const Values& skips, const Levels& levels, const ModelOptions& options) {
  const int last = static_cast<int>(levels.size()) - 1;
  Value x = skips.back();
  for (int index = 0, level = last - 1; level >= 0; ++index, --level) {
    x = upsampling_conv((root / "upsample" / index).as_next_layer(), x, levels[level].filters,
                        levels[level + 1].stride);
    if (skips[level]) x = concat({x, skips[level]}, x.shape().rank() - 1);  // A ConvNeXt has none at stride 2.
    x = conv_pair(root / "up" / index, x, levels[level]);
    // As in nnU-Net, the decoder's coarsest level is left out: it has too few pixels for small structures.
    if (!options.deep_supervision.value_or(false) || level == 0 || index == 0) continue;
    Values& coarser = root.network().coarser_logits;
    coarser.insert(coarser.begin(), logits_of(root / kCoarserHeadsModule / level, x, options.num_classes));
  }
  return logits_of((root / "head").as_next_layer(), x, options.num_classes);
}

Value unet3d(const Scope& root, Value x, const ModelOptions& options) {
  const Levels levels = levels_of(options, sides_of(x));
  check_sides("unet3d", sides_of(x), levels);
  return decode(root, encode(root, x, levels), levels, options);
}

Value unet_with_backbone(const Scope& root, Value x, const ModelOptions& options) {
  const Dims sides = sides_of(x);
  if (sides.rank() != 2) {
    refuse("model.backbone is for 2D, and the patch is {}; give a shape with a side of 1", fmt::join(sides, "x"));
  }
  if (!options.strides.empty() || !options.kernels.empty()) {
    refuse("model.backbone has its own strides and kernels; remove model.strides and model.kernels");
  }
  if (std::ssize(options.filters) != kTrunkStages) {
    refuse("with model.backbone, model.filters are the decoder's {} widths, such as [16, 32, 64, 128, 256]",
           kTrunkStages);
  }
  if (sides[0] % kTrunkStride != 0 || sides[1] % kTrunkStride != 0) {
    refuse("model.backbone needs sides that are multiples of {}, not {}", kTrunkStride, fmt::join(sides, "x"));
  }
  Levels levels = levels_of(options, sides);
  levels.push_back(levels.back());  // Only its stride counts.
  return decode(root, encode_with_backbone(root, x, levels, options.backbone), levels, options);
}

Dims without(const Dims& dims, int axis) {
  Dims rest;
  for (int index = 0; index < dims.rank(); ++index) {
    if (index != axis) rest.push_back(dims[index]);
  }
  return rest;
}

Value unet(const Scope& root, Value x, const ModelOptions& options);

// A patch that is one slice thick goes through a 2D network.
Value unet_on_slices(const Scope& root, Value x, ModelOptions options, int axis) {
  for (auto [field, rows] : {std::pair("strides", &options.strides), std::pair("kernels", &options.kernels)}) {
    check_rows(field, *rows, options.filters.size(), 3);
    for (Dims& row : *rows) {
      if (row[axis] != 1) refuse("model.{} has {}, and the patch has a side of 1 there", field, to_string(row));
      row = without(row, axis);
    }
  }
  const auto as_slice = [&](Value logits) {
    Shape shape = x.shape();
    for (int index = 0; index < 4; ++index) shape[index > axis ? index + 1 : index] = logits.shape()[index];
    return reshape(logits, shape);
  };
  const Value logits = unet(root, reshape(x, without(x.shape(), axis + 1)), options);
  for (Value& coarser : root.network().coarser_logits) coarser = as_slice(coarser);
  return as_slice(logits);
}

Value unet(const Scope& root, Value x, const ModelOptions& options) {
  const Dims sides = sides_of(x);
  if (const auto* flat = std::ranges::find(sides, 1); sides.rank() == 3 && flat != sides.end()) {
    return unet_on_slices(root, x, options, static_cast<int>(flat - sides.begin()));
  }
  if (!options.backbone.empty()) return unet_with_backbone(root, x, options);
  const Levels levels = levels_of(options, sides);
  check_sides("unet", sides, levels);
  return decode(root, encode(root, x, levels), levels, options);
}

}  // namespace

std::vector<Model> unet_family() {
  return {{.name = "unet",
           .default_size = 256,
           .head = "head",
           .forward = unet,
           .features = {.filters = {32, 64, 128, 256, 512}, .backbone = "", .is_unet = true},
           .segments = true},
          {.name = "unet3d",
           .default_size = 128,
           .head = "head",
           .forward = unet3d,
           .features = {.filters = {32, 64, 128, 256, 320, 320}},
           .segments = true,
           .spatial_axes = 3}};
}

}  // namespace traind
