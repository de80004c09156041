#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "worker/artifacts/transformers.h"

namespace traind {
namespace {

// Parts of Transformers' names, each with what timm has there. They apply in order, to a name with a dot before it.
using Replacements = std::vector<std::pair<std::string, std::string>>;

// Transformers' files have the first of each pair of spellings, and the modules of its version 5 have the second.
constexpr std::array<std::array<std::string_view, 3>, 2> kProjections{
    {{".attention.attention.query.", ".attention.attention.key.", ".attention.attention.value."},
     {".attention.q_proj.", ".attention.k_proj.", ".attention.v_proj."}}};

Replacements vit_replacements() {
  return {{".embeddings.cls_token", ".cls_token"},
          {".embeddings.position_embeddings", ".pos_embed"},
          {".embeddings.patch_embeddings.projection.", ".patch_embed.proj."},
          {".encoder.layer.", ".blocks."},
          {".layers.", ".blocks."},
          {std::string(kProjections[0][0]), ".attn.qkv."},
          {std::string(kProjections[1][0]), ".attn.qkv."},
          {".attention.output.dense.", ".attn.proj."},
          {".attention.o_proj.", ".attn.proj."},
          {".intermediate.dense.", ".mlp.fc1."},
          {".output.dense.", ".mlp.fc2."},
          {".layernorm_before.", ".norm1."},
          {".layernorm_after.", ".norm2."},
          {".layer_scale1.lambda1", ".ls1.gamma"},
          {".layer_scale2.lambda1", ".ls2.gamma"},
          {".layernorm.", ".norm."},
          {".classifier.", ".head."}};
}

Replacements resnet_replacements() {
  Replacements replacements{{".embedder.embedder.convolution.", ".conv1."},
                            {".embedder.embedder.normalization.", ".bn1."},
                            {".shortcut.convolution.", ".downsample.0."},
                            {".shortcut.normalization.", ".downsample.1."},
                            {".classifier.1.", ".fc."}};
  for (int index = 0; index < 4; ++index) {  // timm counts stages and convolutions from 1.
    replacements.emplace_back(fmt::format(".encoder.stages.{}.layers.", index), fmt::format(".layer{}.", index + 1));
    replacements.emplace_back(fmt::format(".layer.{}.convolution.", index), fmt::format(".conv{}.", index + 1));
    replacements.emplace_back(fmt::format(".layer.{}.normalization.", index), fmt::format(".bn{}.", index + 1));
  }
  return replacements;
}

Replacements convnext_replacements(std::string_view name) {
  return {{".embeddings.patch_embeddings.", ".stem.0."},
          {".embeddings.layernorm.", ".stem.1."},
          {".layernorm.", name.starts_with(".layernorm.") ? ".head.norm." : ".norm."},
          {".encoder.stages.", ".stages."},
          {".downsampling_layer.", ".downsample."},
          {".layers.", ".blocks."},
          {".dwconv.", ".conv_dw."},
          {".pwconv1.", ".mlp.fc1."},
          {".pwconv2.", ".mlp.fc2."},
          {".layer_scale_parameter", ".gamma"},
          {".classifier.", ".head.fc."}};
}

bool has_part(std::string_view name, std::string_view part) { return name.find(part) != std::string_view::npos; }

std::string replaced(std::string name, std::string_view from, std::string_view to) {
  const size_t at = name.find(from);
  return at == std::string::npos ? name : name.replace(at, from.size(), to);
}

// The stored tensors that timm joins into the one that `stored` begins. There are none for a key or a value.
std::vector<std::string> parts_from(const std::string& stored) {
  for (const auto& [query, key, value] : kProjections) {
    if (has_part(stored, query)) return {stored, replaced(stored, query, key), replaced(stored, query, value)};
    if (has_part(stored, key) || has_part(stored, value)) return {};
  }
  return {stored};
}

}  // namespace

bool has_transformers_names(const SafetensorsReader& reader) {
  return std::ranges::any_of(reader.tensors(), [](const auto& tensor) {
    return has_part(tensor.first, "embeddings.patch_embeddings.") || has_part(tensor.first, "embedder.embedder.");
  });
}

void rename_as_in_timm(std::string_view type, SafetensorsReader& reader) {
  const std::string prefix = fmt::format("{}.", type);  // A model with a head keeps its trunk in this module.
  const Replacements of_family = type == "resnet" ? resnet_replacements() : vit_replacements();
  std::map<std::string, std::vector<std::string>> sources;
  for (const auto& [stored, tensor] : reader.tensors()) {
    std::string name = "." + stored.substr(stored.starts_with(prefix) ? prefix.size() : 0);
    const std::vector<std::string> parts = parts_from(stored);
    if (parts.empty() || name == ".embeddings.mask_token" || name.starts_with(".pooler.")) continue;
    for (const auto& [from, to] : type == "convnext" ? convnext_replacements(name) : of_family) {
      name = replaced(std::move(name), from, to);
    }
    const auto [entry, is_new] = sources.emplace(name.substr(1), parts);
    if (!is_new) refuse("its {} and {} are two names for one tensor", entry->second.front(), stored);
  }
  reader.rename(sources);
}

}  // namespace traind
