#pragma once

#include "worker/onnx/importer.h"

namespace traind::onnx {

// All that is added to attention's scores, or hides some of them. An exported mask is usually a causal triangle and
// each sample's padding, joined and expanded to every query. Taken apart again, it is a flag and a number for each key.
class AttentionMask {
 public:
  // `scores` is [batch, heads, queries, keys]. Whatever is given later must broadcast to it.
  AttentionMask(Emitter& emit, const Shape& scores) : emit_(&emit), scores_(scores) {}

  // Adds a multiple of `bias` to the scores.
  void add(const Tensor& bias, double factor = 1);
  // Hides the keys for which `condition` is not `wanted`.
  void keep(const Tensor& condition, bool wanted = true);
  void make_causal() { is_causal_ = true; }

  // The same, for an input of a call. These look through the nodes that made it.
  void add(const Call& call, size_t input, double factor = 1);
  void keep(const Call& call, size_t input, bool wanted = true);

  bool is_causal() const { return is_causal_; }
  // All but the causal flag, with four axes and -inf for a hidden key. Empty if there is nothing to add.
  std::optional<Tensor> bias() const;

 private:
  Tensor fitted(const Tensor& part) const;
  // Takes over a constant, unless it does more than to hide the later keys or nothing.
  bool absorbs(const Tensor& constant, bool (*hides)(double), double shown);

  Emitter* emit_;
  Shape scores_;
  bool is_causal_ = false;
  Tensors biases_;
  std::vector<std::pair<Tensor, bool>> conditions_;
  int looks_left_ = 32;  // Nodes can share their inputs, so looking through all of them could take exponential time.
};

// Whether the tensor is one number that is low enough to hide a key when it takes the place of a score.
bool is_mask_fill(const Tensor& tensor, double factor);

}  // namespace traind::onnx
