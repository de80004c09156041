#include "engine/training/buckets.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/ops/collective.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

constexpr const char* kLabel = "ranks";

}  // namespace

void Buckets::add(Value own, Use use) {
  if (ranks_ == 1) return use(own);
  // The product is written straight into the bucket, so `own` dies here.
  const Value share = reshape(own, {own.shape().count()}) * (1.0 / ranks_);
  filling_.entries.push_back({share, own.shape(), std::move(use)});
  filling_.bytes += share.type().bytes();
  if (filling_.bytes >= full_bytes_) send();
}

void Buckets::finish() {
  if (filling_.bytes > 0) send();
  receive();
}

void Buckets::send() {
  // Those of odd lengths lie last, where they spoil no other's alignment.
  std::vector<Entry*> in_memory;
  in_memory.reserve(filling_.entries.size());
  for (Entry& entry : filling_.entries) in_memory.push_back(&entry);
  std::ranges::stable_sort(in_memory, std::greater{},
                           [](const Entry* entry) { return std::gcd(entry->shape.count(), 64); });
  Values shares;
  for (int64_t end = 0; Entry* entry : in_memory) {
    entry->offset = std::exchange(end, end + entry->shape.count());
    shares.push_back(entry->share);
  }
  shares[0].graph().set_label(kLabel);
  filling_.pending = begin_sum(concat(shares, 0));
  receive();
  travelling_ = std::exchange(filling_, {});
}

void Buckets::receive() {
  if (!travelling_.pending) return;
  Graph& graph = travelling_.pending.graph();
  graph.set_label(kLabel);
  const Value sums = finish_sum(travelling_.pending);
  for (const auto& [share, shape, use, offset] : travelling_.entries) {
    graph.set_label(graph.node(graph.producer(share.id())).label);
    use(reshape(slice(sums, 0, offset, shape.count()), shape));
  }
  travelling_ = {};
}

}  // namespace traind
