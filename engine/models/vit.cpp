#include "base/error.h"
#include "engine/models/families.h"
#include "engine/models/pooled_features.h"
#include "engine/nn/dropout.h"
#include "engine/nn/layers.h"
#include "engine/ops/attention.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

// Activations are [samples, tokens, width], with the class token first.
constexpr int64_t kPatch = 16;
constexpr int64_t kHeadSize = 64;
constexpr Initializer kStart{Initializer::kNormal, 0.02};

Value norm(const Scope& scope, Value x) { return layer_norm(scope, x, 1e-6); }

Value embed(const Scope& root, Value images, int64_t width) {
  const Value patches = patch_embedding(root / "patch_embed" / "proj", images, width, kPatch);
  const Value token =
      root.declare_embedding({"cls_token", {1, 1, width}, StateRole::kParameter, {Initializer::kNormal, 1e-6}});
  const Value x = concat({broadcast(token, {images.shape()[0], 1, width}), patches}, 1);
  return x + root.declare_embedding({"pos_embed", {1, x.shape()[1], width}, StateRole::kParameter, kStart});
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

Model vit(const std::string& name, int64_t width, int depth) {
  const auto forward = [=](const Scope& root, Value x, const ModelOptions& options) {
    if (x.shape()[1] % kPatch != 0 || x.shape()[2] % kPatch != 0) {
      refuse("{} needs a size that is a multiple of {}, not {}x{}", name, kPatch, x.shape()[1], x.shape()[2]);
    }
    const DropPath drop_attention(root / "drop_path1", depth, options.drop_path_rate / (depth - 1));
    const DropPath drop_mlp(root / "drop_path2", depth, options.drop_path_rate / (depth - 1));
    const bool reads_class_token = options.global_pool == "token";

    const Shape grid{x.shape()[0], x.shape()[1] / kPatch, x.shape()[2] / kPatch, width};
    x = embed(root, x, width);
    const int64_t tokens = x.shape()[1];
    for (int index = 0; index < depth; ++index) {
      const Scope block = (root / "blocks" / index).as_next_layer();
      x = drop_attention(index, self_attention(block / "attn", norm(block / "norm1", x))) + x;
      x = drop_mlp(index, mlp(block / "mlp", norm(block / "norm2", x))) + x;
    }

    if (reads_class_token) x = norm(root / "norm", reshape(slice(x, 1, 0, 1), {x.shape()[0], width}));
    const Scope last = root.as_next_layer();
    if (!reads_class_token) {
      x = norm(last / "fc_norm", global_pool(reshape(slice(x, 1, 1, tokens - 1), grid), options.global_pool));
    }
    return linear(last / "head", dropout(last / "head_drop", x, options.drop_rate), options.num_classes, kStart);
  };
  return {.name = name,
          .default_size = 224,
          .head = "head",
          .forward = forward,
          .features = {.drop_rate = true,
                       .drop_path_rate = true,
                       .global_pools = {"token", "avg", "max", "avgmax"},
                       .patch = kPatch},
          .is_transformer = true,
          .mean = {0.5, 0.5, 0.5},
          .std = {0.5, 0.5, 0.5}};
}

}  // namespace

std::vector<Model> vit_family() {
  return {
      vit("vit_tiny_patch16_224", 192, 12),
      vit("vit_small_patch16_224", 384, 12),
      vit("vit_base_patch16_224", 768, 12),
      vit("vit_large_patch16_224", 1024, 24),
  };
}

}  // namespace traind
