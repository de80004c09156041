// The host side of kernels/gather.cuh.

#include "embedded/gather.h"

#include "engine/backends/gpu/layers/families.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kBlocksPerMultiprocessor = 64;
constexpr int64_t kWays = 16;  // The runs that one stage of the sort merges.
constexpr int64_t kSegment = 32;

enum Stage { kRead, kFirstSort, kSort, kSumSegments, kSumRows };

class Stages {
 public:
  Stages(Launch launch, const DeviceInfo& device, const Shape& table)
      : launch_(std::move(launch)), device_(device), table_(table), indices_(launch_.inputs[1].layout.shape) {
    if (launch_.inputs[0].dtype == DType::kI32) launch_.inputs[0].dtype = DType::kF32;  // Only its bits are moved.
    if (indices_[2] == 1) vector_ = channel_vector(launch_, table[2], &launch_.inputs[1]);
  }

  int64_t count() const { return indices_[1]; }
  int64_t segments() const { return count() / kSegment; }

  // A stage whose result has `extent` along the axis.
  Dispatch over_columns(Stage stage, int64_t extent, std::vector<Argument> arguments) const {
    return dispatch(stage, table_[0] * extent * table_[2] / vector_, 1, std::move(arguments));
  }

  Dispatch sort(int64_t run, std::vector<Argument> arguments) const {
    return dispatch(run == 1 ? kFirstSort : kSort, indices_.count(), run, std::move(arguments));
  }

 private:
  Dispatch dispatch(Stage stage, int64_t items, int64_t run, std::vector<Argument> arguments) const {
    Source source(launch_);
    source.index("items", items).radix("rows", table_[1]).radix("vectors", table_[2] / vector_);
    source.radix("count", count()).radix("segments", std::max<int64_t>(segments(), 1));
    source.radix("line_columns", indices_[2]).index("run", run).radix("merged", std::min(run * kWays, count()));
    source.indices("line", {{"outer", indices_[0] > 1 ? indices_[2] : 0}, {"column", indices_[2] > 1 ? 1 : 0}});
    source.number("kStage", stage).number("kVector", stage == kFirstSort || stage == kSort ? 1 : vector_);
    source.number("kThreads", kThreads).number("kSegment", kSegment).code(embedded::gather);
    const int64_t blocks = std::min(ceil_div(items, kThreads), kBlocksPerMultiprocessor * device_.multiprocessors);
    return source.dispatch(blocks, kThreads, std::move(arguments));
  }

  Launch launch_;
  const DeviceInfo& device_;
  Shape table_;
  Shape indices_;
  int vector_ = 1;
};

}  // namespace

Recipe gather_recipe(const Launch& launch, const DeviceInfo& device) {
  const Stages stages(launch, device, launch.inputs[0].layout.shape);
  const Argument unused = output(0);
  return {{stages.over_columns(kRead, stages.count(), {input(0), input(1), unused, unused, unused, output(0)})}};
}

// The workspace holds two arrays of keys, between which the sort alternates, and then the segments' sums.
Recipe gather_gradient_recipe(const Launch& launch, const DeviceInfo& device) {
  const Shape& table = launch.outputs[0].layout.shape;
  const Stages stages(launch, device, table);
  const int64_t key_bytes = round_up(launch.inputs[1].layout.shape.count(), 2) * int64_t{sizeof(uint64_t)};
  Argument keys = kWorkspace;
  Argument sorted{Argument::kWorkspace, 0, key_bytes};
  const auto arguments = [&] {
    return std::vector{input(0), input(1), keys, sorted, {Argument::kWorkspace, 0, 2 * key_bytes}, output(0)};
  };

  Recipe recipe{.workspace_bytes = 2 * key_bytes + table[0] * stages.segments() * table[2] * size_of(DType::kF32)};
  for (int64_t run = 1; run == 1 || run < stages.count(); run *= kWays) {
    recipe.dispatches.push_back(stages.sort(run, arguments()));
    std::swap(keys, sorted);
  }
  if (stages.segments() > 0)
    recipe.dispatches.push_back(stages.over_columns(kSumSegments, stages.segments(), arguments()));
  recipe.dispatches.push_back(stages.over_columns(kSumRows, table[1], arguments()));
  return recipe;
}

}  // namespace traind::gpu
