// A task is one head of one sample. It packs the keys and values once, and holds the scores of only one block of
// queries at a time. For the gradient of a bias that the samples share, a task goes through all samples in order.

#include <limits>
#include <utility>

#include "engine/backends/cpu/kernels.h"
#include "engine/backends/cpu/products/gemm.h"
#include "engine/backends/cpu/products/sharing.h"
#include "engine/backends/cpu/products/softmax.h"
#include "engine/ops/attention.h"

namespace traind::cpu {
namespace {

constexpr int64_t kQueryBlock = 72;

enum Input { kQ, kK, kV, kY, kLogSums, kDy };

Matrix band(const Matrix& matrix, Range rows) {
  return {{matrix.at[rows.begin], matrix.at.stride}, length(rows), matrix.columns, matrix.column_stride};
}

// One head's tensors, and the scratch memory that it has not used yet.
class Head {
 public:
  Head(const Launch& launch, const Addresses& addresses, int64_t task, const Gemm& gemm, float* scratch)
      : launch_(launch),
        addresses_(addresses),
        gemm_(gemm),
        sample_(task / launch.inputs[kQ].layout.shape[2]),
        head_(task % launch.inputs[kQ].layout.shape[2]),
        scratch_(scratch) {}

  // As [tokens, head size].
  Matrix input(int index) const { return matrix(launch_.inputs[index].layout, addresses_.input(index)); }
  Matrix output(int index) const { return matrix(launch_.outputs[index].layout, addresses_.output(index)); }

  // In a tensor whose axes begin with samples, heads and queries.
  int64_t offset(const Dims& strides, int64_t query) const {
    return sample_ * strides[0] + head_ * strides[1] + query * strides[2];
  }

  const float* data(int input) const { return addresses_.input(input); }

  float* take(int64_t floats) { return std::exchange(scratch_, scratch_ + floats); }

  Panels pack(const Matrix& matrix) {
    const Panels panels =
        gemm_.panels(take(gemm_.panel_floats(matrix.rows, matrix.columns)), matrix.rows, matrix.columns);
    gemm_.pack(matrix, panels, 0);
    return panels;
  }

  // Copies a matrix to rows that are `stride` apart.
  Matrix copy(const Matrix& matrix, float* to, int64_t stride) const {
    gemm_.pack(matrix, gemm_.in_place(to, stride), 0);
    return {{to, stride}, matrix.rows, matrix.columns};
  }

  // c = a * b, or c += a * b.
  void multiply(const Matrix& a, const Panels& b, const Matrix& c, bool accumulate = false) const {
    const Segment whole{0, 0, a.columns};
    gemm_.multiply({c.rows, c.columns, {&whole, 1}, a.at, a.column_stride, b, c.at, accumulate});
  }

 private:
  Matrix matrix(const Layout& layout, const float* data) const {
    const Dims& strides = layout.strides;
    return {
        {data + sample_ * strides[0] + head_ * strides[2], strides[1]}, layout.shape[1], layout.shape[3], strides[3]};
  }

  const Launch& launch_;
  const Addresses& addresses_;
  const Gemm& gemm_;
  int64_t sample_;
  int64_t head_;
  float* scratch_;
};

class AttentionKernel final : public CpuKernel {
 public:
  explicit AttentionKernel(const Launch& launch)
      : launch_(launch),
        is_gradient_(launch.op != &kAttention),
        scale_(static_cast<float>(launch.get<AttentionAttributes>().scale)),
        causal_(launch.get<AttentionAttributes>().causal),
        dropout_(static_cast<float>(launch.get<AttentionAttributes>().dropout)),
        bias_(attention_bias_input(*launch.op, launch.inputs.size())),
        queries_(Blocks::up_to(kQueryBlock, launch.inputs[kQ].layout.shape[1], kTileRows)),
        keys_(launch.inputs[kK].layout.shape[1]),
        size_(launch.inputs[kQ].layout.shape[3]),
        score_stride_(spread(keys_)),
        row_stride_(spread(size_)) {
    const Shape& q = launch.inputs[kQ].layout.shape;
    if (bias_) bias_strides_ = launch.inputs[*bias_].layout.strides_over({q[0], q[2], q[1], keys_});
  }

  int64_t workspace_bytes() const override { return thread_count() * scratch_floats() * size_of(DType::kF32); }

  void run(const Addresses& addresses) override {
    const Shape& shape = launch_.inputs[kQ].layout.shape;
    const int64_t tasks = launch_.outputs[0].layout.shape[0] * shape[2];
    for_each_task(tasks, [&](int64_t task, int thread) {
      float* scratch = reinterpret_cast<float*>(addresses.workspace) + thread * scratch_floats();
      float* d_bias = launch_.op == &kAttentionBiasGradient ? addresses.output(0) + task * shape[1] * keys_ : nullptr;
      if (d_bias != nullptr) std::fill_n(d_bias, shape[1] * keys_, 0.0F);
      for (int64_t each = task; each < shape[0] * shape[2]; each += tasks) {
        Head head(launch_, addresses, each, gemm_, scratch);
        is_gradient_ ? backward(head, d_bias) : forward(head, addresses.output(1));
      }
    });
  }

 private:
  int64_t score_floats() const { return queries_.largest() * score_stride_; }
  int64_t row_floats() const { return queries_.largest() * row_stride_; }
  int64_t scratch_floats() const {
    const int64_t across = gemm_.panel_floats(size_, keys_) + score_floats();
    return gemm_.panel_floats(keys_, size_) + (is_gradient_ ? 2 * across + 3 * row_floats() : across);
  }

  // Scores are computed in whole vectors, and used only as far as there are keys.
  Matrix scores_in(const float* data, Range queries) const { return {{data, score_stride_}, length(queries), keys_}; }
  Matrix padded(const Matrix& scores) const { return {scores.at, scores.rows, round_up(keys_, gemm_.lanes)}; }

  // Applies the bias and the causal mask to a query's scores, and returns the scale that they still need.
  float mask(const Head& head, int64_t query, float* scores) const {
    const int64_t seen = causal_ ? std::min(query + 1, keys_) : keys_;
    std::fill(scores + seen, scores + keys_, -std::numeric_limits<float>::infinity());
    if (!bias_) return scale_;
    softmax_.add_bias(scores, seen, scale_, head.data(*bias_) + head.offset(bias_strides_, query), bias_strides_[3]);
    return 1;
  }

  void drop(const Head& head, int64_t query, float* values) const {
    if (dropout_ == 0) return;
    const int seeds = *bias_ + 1;
    softmax_.drop(values, keys_, head.data(seeds)[head.offset(launch_.inputs[seeds].layout.strides, query)], dropout_);
  }

  void forward(Head& head, float* log_sums) const {
    const Panels keys = head.pack(head.input(kK).transposed());
    const Panels values = head.pack(head.input(kV));
    float* scores = head.take(score_floats());
    for (int64_t block = 0; block < queries_.count; ++block) {
      const Range rows = queries_[block];
      head.multiply(band(head.input(kQ), rows), keys, padded(scores_in(scores, rows)));
      for (int64_t row = 0; row < length(rows); ++row) {
        const int64_t query = rows.begin + row;
        float* own = scores + row * score_stride_;
        log_sums[head.offset(launch_.outputs[1].layout.strides, query)] =
            softmax_.forward(own, keys_, mask(head, query, own));
        drop(head, query, own);
      }
      head.multiply(scores_in(scores, rows), values, band(head.output(0), rows));
    }
  }

  // If there is a `d_bias`, this only adds the gradients of the scores to it.
  void backward(Head& head, float* d_bias) const {
    const Panels keys_across = head.pack(head.input(kK).transposed());
    const Panels values_across = head.pack(head.input(kV).transposed());
    const Panels keys = head.pack(head.input(kK));
    float* scores = head.take(score_floats());
    float* gradients = head.take(score_floats());
    float* q_rows = head.take(row_floats());
    float* y_rows = head.take(row_floats());
    float* dy_rows = head.take(row_floats());
    for (int64_t block = 0; block < queries_.count; ++block) {
      const Range rows = queries_[block];
      const Matrix q = head.copy(band(head.input(kQ), rows), q_rows, row_stride_);
      const Matrix y = head.copy(band(head.input(kY), rows), y_rows, row_stride_);
      const Matrix dy = head.copy(band(head.input(kDy), rows), dy_rows, row_stride_);
      const Matrix probabilities = scores_in(scores, rows);
      const Matrix d_scores = scores_in(gradients, rows);
      head.multiply(q, keys_across, padded(probabilities));
      head.multiply(dy, values_across, padded(d_scores));
      for (int64_t row = 0; row < length(rows); ++row) {
        const int64_t query = rows.begin + row;
        float* own = scores + row * score_stride_;
        float* d_own = gradients + row * score_stride_;
        drop(head, query, d_own);
        softmax_.backward(own, d_own, keys_, mask(head, query, own),
                          head.data(kLogSums)[head.offset(launch_.inputs[kLogSums].layout.strides, query)],
                          softmax_.dot(y.at[row], dy.at[row], size_), d_bias != nullptr ? 1 : scale_);
        drop(head, query, own);
        for (int64_t key = 0; d_bias != nullptr && key < keys_; ++key) d_bias[query * keys_ + key] += d_own[key];
      }
      if (d_bias != nullptr) continue;
      head.multiply(d_scores, keys, band(head.output(kQ), rows));
      head.multiply(d_scores.transposed(), gemm_.in_place(q_rows, row_stride_), head.output(kK), block > 0);
      head.multiply(probabilities.transposed(), gemm_.in_place(dy_rows, row_stride_), head.output(kV), block > 0);
    }
  }

  Gemm gemm_ = gemm();
  SoftmaxOps softmax_ = softmax_ops();
  Launch launch_;
  bool is_gradient_;
  float scale_;
  bool causal_;
  float dropout_;
  std::optional<int> bias_;  // Its place among the inputs.
  Dims bias_strides_;
  Blocks queries_;
  int64_t keys_;
  int64_t size_;  // The head size.
  int64_t score_stride_;
  int64_t row_stride_;
};

}  // namespace

KernelPtr make_attention(const Launch& launch) { return std::make_unique<AttentionKernel>(launch); }

}  // namespace traind::cpu
