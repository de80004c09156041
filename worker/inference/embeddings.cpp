#include "worker/inference/embeddings.h"

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/nn/weight_uses.h"
#include "engine/ops/view.h"
#include "engine/passes/simplify.h"

namespace traind {
namespace {

constexpr const char* kPort = "traind.embeddings";
constexpr std::string_view kMeaning = "an embedding is what a model's head sees";

}  // namespace

void Embeddings::add_to(Graph& graph, const Model& model, int64_t batch) {
  if (!are_wanted_) return;
  graph = prune(graph);
  std::vector<WeightUse> uses = weight_uses(graph);
  std::erase_if(uses, [&](const WeightUse& use) {
    return use.kind == WeightUse::kOther || use.weight != model.head + ".weight";
  });
  if (uses.empty()) {
    refuse("{}, and the head of {} cannot be told: its last layer is no linear one with a weight called NAME.weight",
           kMeaning, model.name);
  }
  if (uses.size() > 1)
    refuse("{}, and {} applies its head ({}) {} times", kMeaning, model.name, model.head, uses.size());
  const Value seen = uses.front().input;
  batch_ = batch;
  width_ = seen.shape().back();
  if (seen.shape().count() != batch * width_) {
    refuse("{}, and the head ({}) of {} sees each pixel or token, not one vector for each sample", kMeaning, model.head,
           model.name);
  }
  output(kPort, reshape(seen, {batch, width_}));
}

void Embeddings::read(const Executor& executor) {
  if (!are_wanted_) return;
  values_.resize(batch_ * width_);
  executor.read(kPort, std::as_writable_bytes(std::span(values_)));
  unread_ = values_;
}

void Embeddings::give_next(v1::Prediction& prediction) {
  const std::span row = unread_.first(width_);
  unread_ = unread_.subspan(width_);
  if (prediction.error().empty()) prediction.mutable_embedding()->Assign(row.begin(), row.end());
}

}  // namespace traind
