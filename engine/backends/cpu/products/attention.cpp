// A task is one head of one sample. It holds the scores of only one block of queries at a time.

#include <cmath>

#include "engine/backends/cpu/kernels.h"
#include "engine/backends/cpu/products/gemm.h"
#include "engine/backends/cpu/threads.h"
#include "engine/backends/cpu/vector_ops.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

constexpr int64_t kQueryBlock = 96;

struct Matrix {
  float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride = 1;

  float& at(int64_t row, int64_t column = 0) const { return data[row * row_stride + column * column_stride]; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Matrix band(int64_t top, int64_t height) const { return {&at(top), height, columns, row_stride, column_stride}; }
};

class AttentionKernel : public CpuKernel {
 public:
  explicit AttentionKernel(const Launch& launch)
      : launch_(launch),
        scale_(static_cast<float>(launch.get<double>())),
        queries_(launch.inputs[0].layout.shape[1]),
        keys_(launch.inputs[1].layout.shape[1]),
        heads_(launch.inputs[0].layout.shape[2]),
        panel_floats_(std::max({keys_, kQueryBlock, launch.inputs[0].layout.shape[3]}) * kPanelWidth) {}

  int64_t workspace_bytes() const final { return thread_count() * scratch_floats() * size_of(DType::kF32); }

  void run(const Addresses& addresses) final {
    for_each_task(launch_.inputs[0].layout.shape[0] * heads_, [&](int64_t task, int thread) {
      float* panel = reinterpret_cast<float*>(addresses.workspace) + thread * scratch_floats();
      const int64_t block = even_block(queries_, kQueryBlock);
      for (int64_t top = 0; top < queries_; top += block) {
        const int64_t height = std::min(block, queries_ - top);
        float* scores = panel + panel_floats_;
        run_block({addresses, task / heads_, task % heads_, top, panel, Matrix{scores, height, keys_, keys_},
                   Matrix{scores + kQueryBlock * keys_, height, keys_, keys_}});
      }
    });
  }

 protected:
  enum Input { kQ, kK, kV, kY, kLogSums, kDy };

  struct Block {
    const Addresses& addresses;
    int64_t sample;
    int64_t head;
    int64_t top;  // Its first query.
    float* panel;
    Matrix scores;
    Matrix score_gradients;
  };

  virtual void run_block(const Block& block) const = 0;

  // The block's head of a tensor, as [tokens, head size].
  Matrix input(const Block& block, int index) const {
    return head(block, launch_.inputs[index], block.addresses.inputs[index]);
  }
  Matrix output(const Block& block, int index) const {
    return head(block, launch_.outputs[index], block.addresses.outputs[index]);
  }
  static Matrix own_rows(const Block& block, const Matrix& matrix) { return matrix.band(block.top, block.scores.rows); }

  // c = a * b, or c += a * b. The rows of c must be contiguous.
  void multiply(const Block& block, const Matrix& a, const Matrix& b, const Matrix& c, bool accumulate = false) const {
    const Segment whole{0, 0, b.rows};
    for (int64_t column = 0; column < c.columns; column += kPanelWidth) {
      const int64_t width = std::min(kPanelWidth, c.columns - column);
      gemm_.pack(&b.at(0, column), b.row_stride, b.column_stride, b.rows, width, block.panel);
      for (int64_t row = 0; row < c.rows; row += kTileRows) {
        gemm_.multiply({&a.at(row), a.row_stride, a.column_stride, block.panel, std::span(&whole, 1),
                        &c.at(row, column), c.row_stride, std::min(kTileRows, c.rows - row), width, accumulate});
      }
    }
  }

  void compute_scores(const Block& block) const {
    multiply(block, own_rows(block, input(block, kQ)), input(block, kK).transposed(), block.scores);
  }

  // row = exp(scale * row - shift)
  void exponentiate(std::span<float> row, float shift) const {
    for (float& score : row) score = score * scale_ - shift;
    exp_(row.data(), row.data(), nullptr, nullptr, std::ssize(row));
  }

  const Launch& launch() const { return launch_; }
  float scale() const { return scale_; }

 private:
  int64_t scratch_floats() const { return panel_floats_ + 2 * kQueryBlock * keys_; }

  static Matrix head(const Block& block, const View& view, std::byte* address) {
    const Dims& strides = view.layout.strides;
    return {reinterpret_cast<float*>(address) + block.sample * strides[0] + block.head * strides[2],
            view.layout.shape[1], view.layout.shape[3], strides[1], strides[3]};
  }

  Gemm gemm_ = gemm();
  MapFunction exp_ = vector_ops().map(ScalarOp::kExp);
  Launch launch_;
  float scale_;
  int64_t queries_;
  int64_t keys_;
  int64_t heads_;
  int64_t panel_floats_;
};

int64_t log_sum_offset(const View& log_sums, int64_t sample, int64_t head, int64_t query) {
  const Dims& strides = log_sums.layout.strides;
  return sample * strides[0] + head * strides[1] + query * strides[2];
}

class Forward final : public AttentionKernel {
 public:
  using AttentionKernel::AttentionKernel;

 private:
  void run_block(const Block& block) const override {
    compute_scores(block);
    for (int64_t query = 0; query < block.scores.rows; ++query) {
      const std::span row(&block.scores.at(query), block.scores.columns);
      const float shift = scale() * reduce(max_, row);
      exponentiate(row, shift);
      const float total = reduce(sum_, row);
      for (const float share = 1 / total; float& weight : row) weight *= share;
      const int64_t at = log_sum_offset(launch().outputs[1], block.sample, block.head, block.top + query);
      block.addresses.output(1)[at] = shift + std::log(total);
    }
    multiply(block, block.scores, input(block, kV), own_rows(block, output(block, 0)));
  }

  static float reduce(const Reducer& reducer, std::span<const float> row) {
    float result = 0;
    reducer.along_rows(row.data(), 1, std::ssize(row), {&result, nullptr});
    return result;
  }

  Reducer max_ = vector_ops().reducer(Reduction::kMax);
  Reducer sum_ = vector_ops().reducer(Reduction::kSum);
};

class Gradient final : public AttentionKernel {
 public:
  using AttentionKernel::AttentionKernel;

 private:
  void run_block(const Block& block) const override {
    const Matrix y = own_rows(block, input(block, kY));
    const Matrix dy = own_rows(block, input(block, kDy));
    const Matrix& d_scores = block.score_gradients;
    compute_scores(block);
    multiply(block, dy, input(block, kV).transposed(), d_scores);
    for (int64_t query = 0; query < y.rows; ++query) {
      const std::span probabilities(&block.scores.at(query), block.scores.columns);
      const int64_t at = log_sum_offset(launch().inputs[kLogSums], block.sample, block.head, block.top + query);
      exponentiate(probabilities, block.addresses.input(kLogSums)[at]);
      float expected = 0;
      for (int64_t i = 0; i < y.columns; ++i) expected += y.at(query, i) * dy.at(query, i);
      float* row = &d_scores.at(query);
      for (size_t key = 0; key < probabilities.size(); ++key)
        row[key] = scale() * probabilities[key] * (row[key] - expected);
    }
    multiply(block, d_scores, input(block, kK), own_rows(block, output(block, kQ)));
    multiply(block, d_scores.transposed(), own_rows(block, input(block, kQ)), output(block, kK), block.top > 0);
    multiply(block, block.scores.transposed(), dy, output(block, kV), block.top > 0);
  }
};

}  // namespace

KernelPtr make_attention(const Launch& launch) { return std::make_unique<Forward>(launch); }
KernelPtr make_attention_gradient(const Launch& launch) { return std::make_unique<Gradient>(launch); }

}  // namespace traind::cpu
