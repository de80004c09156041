#include "base/error.h"
#include "engine/models/families.h"
#include "engine/models/pooled_features.h"
#include "engine/models/positions.h"
#include "engine/nn/dropout.h"
#include "engine/nn/layers.h"
#include "engine/ops/attention.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

// Activations are [samples, tokens, width], with the class token first.
constexpr int64_t kHeadSize = 64;
constexpr Initializer kStart{Initializer::kNormal, 0.02};

struct Design {
  int64_t width;
  int depth;
  int64_t patch = 16;
  std::optional<double> layer_scale;  // The initial value, if the branches have one.
};

Value embed(const Scope& root, Value images, const Design& design, const ModelOptions& options) {
  const int64_t width = design.width;
  const Value patches = patch_embedding(root / "patch_embed" / "proj", images, width, design.patch);
  const Value token =
      root.declare_embedding({"cls_token", {1, 1, width}, StateRole::kParameter, {Initializer::kNormal, 1e-6}});
  const Value x = concat({broadcast(token, {images.shape()[0], 1, width}), patches}, 1);

  const Shape grid{images.shape()[1] / design.patch, images.shape()[2] / design.patch};
  const Shape stored = options.position_grid.empty() ? grid : Shape(options.position_grid);
  const Value positions =
      root.declare_embedding({"pos_embed", {1, 1 + stored.count(), width}, StateRole::kParameter, kStart});
  return x + resample_positions(root, positions, stored, grid, *options.position_antialias);
}

Value self_attention(const Scope& scope, Value x) {
  const int64_t samples = x.shape()[0];
  const int64_t width = x.shape()[2];
  const Value packed = linear(scope / "qkv", x, 3 * width, kStart);
  const Values qkv = split(reshape(packed, {samples, x.shape()[1], 3 * width / kHeadSize, kHeadSize}), 2, 3);
  return linear(scope / "proj", reshape(attention(qkv[0], qkv[1], qkv[2]), x.shape()), width, kStart);
}

Value mlp(const Scope& scope, Value x) {
  const int64_t width = x.shape().back();
  return linear(scope / "fc2", gelu(linear(scope / "fc1", x, 4 * width, kStart)), width, kStart);
}

Value blocks(const Scope& root, Value x, const Design& design, const ModelOptions& options) {
  const DropPath drop_attention(root / "drop_path1", design.depth, options.drop_path_rate / (design.depth - 1));
  const DropPath drop_mlp(root / "drop_path2", design.depth, options.drop_path_rate / (design.depth - 1));
  const auto norm = [&](const Scope& scope) { return layer_norm(scope, x, *options.layer_norm_eps); };
  const auto scaled = [&](const Scope& scope, Value branch) {
    return design.layer_scale ? layer_scale(scope, branch, *design.layer_scale) : branch;
  };
  for (int index = 0; index < design.depth; ++index) {
    const Scope block = (root / "blocks" / index).as_next_layer();
    x = drop_attention(index, scaled(block / "ls1", self_attention(block / "attn", norm(block / "norm1")))) + x;
    x = drop_mlp(index, scaled(block / "ls2", mlp(block / "mlp", norm(block / "norm2")))) + x;
  }
  return x;
}

// Gives what the head sees, and begins the head's layer. `grid` is [samples, rows, columns, width].
Value pool(const Scope& root, Value x, const Shape& grid, const ModelOptions& options) {
  const auto norm = [&](const Scope& scope, Value y) { return layer_norm(scope, y, *options.layer_norm_eps); };
  const auto token = [&] { return reshape(slice(x, 1, 0, 1), {grid[0], grid[3]}); };
  const auto patches = [&] { return reshape(slice(x, 1, 1, grid[1] * grid[2]), grid); };
  if (options.global_pool == "token") {
    x = norm(root / "norm", token());
  } else if (options.global_pool == "cattokenavg") {  // As in DINOv2's own classifiers.
    x = norm(root / "norm", x);
    x = concat({token(), global_pool(patches(), "avg")}, 1);
  } else {
    return norm(root.as_next_layer() / "fc_norm", global_pool(patches(), options.global_pool));
  }
  root.as_next_layer();
  return x;
}

Model transformer(const std::string& name, const Design& design) {
  const auto forward = [=](const Scope& root, Value x, const ModelOptions& options) {
    const int64_t patch = design.patch;
    if (x.shape()[1] % patch != 0 || x.shape()[2] % patch != 0) {
      refuse("{} needs a size that is a multiple of {}, not {}x{}", name, patch, x.shape()[1], x.shape()[2]);
    }
    const Shape grid{x.shape()[0], x.shape()[1] / patch, x.shape()[2] / patch, design.width};
    x = pool(root, blocks(root, embed(root, x, design, options), design, options), grid, options);
    return linear(root / "head", dropout(root / "head_drop", x, options.drop_rate), options.num_classes, kStart);
  };
  return {.name = name,
          .default_size = 224,
          .head = "head",
          .forward = forward,
          .features = {.drop_rate = true,
                       .drop_path_rate = true,
                       .global_pools = {"token", "avg", "max", "avgmax", "cattokenavg"},
                       .has_layer_norms = true,
                       .patch = design.patch},
          .is_transformer = true};
}

Model vit(const std::string& name, int64_t width, int depth) {
  Model model = transformer(name, {.width = width, .depth = depth});
  model.mean = model.std = {0.5, 0.5, 0.5};
  return model;
}

Model dinov2(const std::string& name, int64_t width, int depth) {
  Model model = transformer(name, {.width = width, .depth = depth, .patch = 14, .layer_scale = 1e-5});
  model.default_size = 518;
  return model;
}

}  // namespace

std::vector<Model> vit_family() {
  return {
      vit("vit_tiny_patch16_224", 192, 12),         vit("vit_small_patch16_224", 384, 12),
      vit("vit_base_patch16_224", 768, 12),         vit("vit_large_patch16_224", 1024, 24),
      dinov2("vit_small_patch14_dinov2", 384, 12),  dinov2("vit_base_patch14_dinov2", 768, 12),
      dinov2("vit_large_patch14_dinov2", 1024, 24),
  };
}

}  // namespace traind
