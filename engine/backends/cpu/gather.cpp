#include "engine/ops/gather.h"

#include <cstring>

#include "engine/backends/cpu/kernels.h"
#include "engine/backends/cpu/threads.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

constexpr int64_t kLeastForThread = 16384;
constexpr int64_t kAmpleForTask = 262144;

// A task writes a stretch of the output's rows, counted through all the outer slices. For the gradient it reads all of
// a slice's indices, and adds the terms of its own rows in their order. So the bits do not depend on the threads.
class GatherKernel final : public CpuKernel {
 public:
  explicit GatherKernel(const Launch& launch)
      : is_gradient_(launch.op == &kGatherGradient),
        table_((is_gradient_ ? launch.outputs : launch.inputs)[0].layout.shape),
        count_(launch.inputs[1].layout.shape[1]),
        strides_(launch.inputs[1].layout.strides_over({table_[0], count_, table_[2]})),
        has_whole_rows_(launch.inputs[1].layout.shape[2] == 1),
        output_rows_(launch.outputs[0].layout.shape[1]),
        tasks_(
            std::min(tasks_for(table_[0] * std::max(output_rows_, count_) * table_[2], kLeastForThread, kAmpleForTask),
                     table_[0] * output_rows_)) {}

  void run(const Addresses& addresses) override {
    const auto run_task = [&](int64_t task, int /*thread*/) {
      const auto [begin, end] = part_of(table_[0] * output_rows_, tasks_, task);
      for (int64_t outer = begin / output_rows_; outer < ceil_div(end, output_rows_); ++outer) {
        const int64_t first = outer * output_rows_;
        const Range rows{std::max<int64_t>(begin - first, 0), std::min(end - first, output_rows_)};
        const int32_t* indices = reinterpret_cast<const int32_t*>(addresses.inputs[1]) + outer * strides_[0];
        const float* from = addresses.input(0) + outer * (is_gradient_ ? count_ : table_[1]) * table_[2];
        float* to = addresses.output(0) + first * table_[2];
        is_gradient_ ? add(from, indices, rows, to) : copy(from, indices, rows, to);
      }
    };
    for_each_task(tasks_, run_task, tasks_ > 1);
  }

 private:
  // Calls visit(row of the table, first column, columns) for each run of columns that shares one index.
  template <typename Visit>
  void for_each_run(const int32_t* indices, int64_t position, Visit visit) const {
    indices += position * strides_[1];
    if (has_whole_rows_) return visit(gathered_row(*indices, table_[1]), 0, table_[2]);
    for (int64_t column = 0; column < table_[2]; ++column) visit(gathered_row(indices[column], table_[1]), column, 1);
  }

  // It copies bits, so the table may also be of i32.
  void copy(const float* table, const int32_t* indices, Range positions, float* y) const {
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      for_each_run(indices, position, [&](int64_t row, int64_t column, int64_t columns) {
        std::memcpy(y + position * table_[2] + column, table + row * table_[2] + column, columns * sizeof(float));
      });
    }
  }

  void add(const float* dy, const int32_t* indices, Range rows, float* table) const {
    std::fill(table + rows.begin * table_[2], table + rows.end * table_[2], 0.0F);
    for (int64_t position = 0; position < count_; ++position) {
      for_each_run(indices, position, [&](int64_t row, int64_t column, int64_t columns) {
        if (row < rows.begin || row >= rows.end) return;
        const float* terms = dy + position * table_[2] + column;
        float* sums = table + row * table_[2] + column;
        for (int64_t i = 0; i < columns; ++i) sums[i] += terms[i];
      });
    }
  }

  bool is_gradient_;
  Shape table_;
  int64_t count_;  // The indices along the axis.
  Dims strides_;   // Of the indices.
  bool has_whole_rows_;
  int64_t output_rows_;  // In one outer slice.
  int64_t tasks_;
};

}  // namespace

KernelPtr make_gather(const Launch& launch) { return std::make_unique<GatherKernel>(launch); }

}  // namespace traind::cpu
