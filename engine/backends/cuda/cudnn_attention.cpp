#include "engine/backends/cuda/cudnn_graph.h"
#include "engine/backends/cuda/operands.h"
#include "engine/ops/attention.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu::cuda {
namespace {

enum Input { kQ, kK, kV, kY, kLogSums, kDy };

const Dims kByHead{0, 2, 1, 3};            // cuDNN's order: batch, heads, tokens, head size.
const Dims kByHeadTransposed{0, 2, 3, 1};  // kByHead with the last two axes swapped.
const Dims kTransposed{0, 1, 3, 2};        // Swaps the last two axes of a tensor in cuDNN's order.

// [batch, heads, queries, columns]
Layout per_query(const Launch& launch, int64_t columns) {
  const Shape& q = launch.inputs[kQ].layout.shape;
  return Layout::dense({q[0], q[2], q[1], columns});
}

// The workspace for each query's dot product of y and dy.
int64_t row_sums_bytes(const Launch& launch) { return round_up(per_query(launch, 1).shape.count() * 4, 256); }

Descriptor bind_scalar(CudnnGraph& graph, double value) {
  return graph.bind(static_cast<float>(value), DType::kF32, Layout::dense({1, 1, 1, 1}));
}

// cuDNN's "stats" are our log_sums: the largest scaled score plus the natural log of the sum of exp(score - largest).
CudnnGraph forward_graph(const Launch& launch) {
  CudnnGraph graph;
  graph.operations.push_back(
      Descriptor(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR)
          .set(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, graph.bind(launch, {Argument::kInput, kQ}, kByHead))
          .set(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, graph.bind(launch, {Argument::kInput, kK}, kByHead))
          .set(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, graph.bind(launch, {Argument::kInput, kV}, kByHead))
          .set(CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, graph.bind(launch, {Argument::kOutput, 0}, kByHead))
          .set(CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC,
               graph.bind(Argument{Argument::kOutput, 1}, DType::kF32, per_query(launch, 1)))
          .set(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, bind_scalar(graph, launch.get<AttentionAttributes>().scale))
          .finalize());
  return graph;
}

// cuDNN recognises the gradient as one pattern of plain operations, and runs it fused. The pattern leaves no freedom,
// down to the factor of one that stands for dropout. As dq is written directly, it is the deterministic form.
class GradientGraph {
 public:
  explicit GradientGraph(const Launch& launch) : launch_(launch) {}

  CudnnGraph build() && {
    const DType dtype = launch_.inputs[kQ].dtype;
    const Layout& keys = launch_.inputs[kK].layout;
    const Layout square = per_query(launch_, keys.shape[1]);
    const Layout rows = per_query(launch_, 1);
    const auto input = [&](int index, const Dims& order) {
      return graph_.bind(launch_, {Argument::kInput, index}, order);
    };
    const auto output = [&](int index) { return graph_.bind(launch_, {Argument::kOutput, index}, kByHead); };
    const auto fp32 = [&](const Layout& layout) { return graph_.intermediate(DType::kF32, layout); };
    const auto transposed = [&](const Descriptor& x) {
      return reshape(x, graph_.intermediate(dtype, permuted(square, kTransposed)));
    };

    const Descriptor q = input(kQ, kByHead);
    const Descriptor k_transposed = input(kK, kByHeadTransposed);
    const Descriptor dy = input(kDy, kByHead);
    const Descriptor log_sums = graph_.bind(Argument{Argument::kInput, kLogSums}, DType::kF32, rows);
    const Descriptor scale = bind_scalar(graph_, launch_.get<AttentionAttributes>().scale);

    graph_.reserved_bytes = row_sums_bytes(launch_);
    Descriptor expected =
        pointwise(CUDNN_POINTWISE_MUL, dy, input(kY, kByHead), fp32(per_query(launch_, keys.shape[3])));
    expected = sum(expected, fp32(rows));
    expected = pointwise(CUDNN_POINTWISE_MUL, expected, bind_scalar(graph_, 1),
                         graph_.bind(Argument{Argument::kWorkspace}, DType::kF32, rows));

    Descriptor p = matmul(q, k_transposed, fp32(square));
    p = pointwise(CUDNN_POINTWISE_MUL, p, scale, fp32(square));
    p = pointwise(CUDNN_POINTWISE_SUB, p, log_sums, fp32(square));
    p = pointwise(CUDNN_POINTWISE_EXP, p, std::nullopt, fp32(square));
    matmul(transposed(p), dy, output(kV));

    Descriptor d_scores = matmul(dy, input(kV, kByHeadTransposed), fp32(square));
    d_scores = pointwise(CUDNN_POINTWISE_SUB, d_scores, expected, fp32(square));
    d_scores = pointwise(CUDNN_POINTWISE_MUL, d_scores, p, fp32(square));
    d_scores = pointwise(CUDNN_POINTWISE_MUL, d_scores, scale, fp32(square));
    matmul(transposed(d_scores), q, output(kK));
    matmul(d_scores, reshape(k_transposed, fp32(permuted(keys, kByHead))), output(kQ));
    return std::move(graph_);
  }

 private:
  // Each method below adds an operation that writes `y`, and returns `y`.

  Descriptor pointwise(cudnnPointwiseMode_t mode, const Descriptor& x, const std::optional<Descriptor>& b,
                       const Descriptor& y) {
    Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
                  Descriptor(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
                      .set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
                      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
                      .finalize());
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, x);
    if (b) operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, *b);
    return add(operation, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y);
  }

  Descriptor sum(const Descriptor& x, const Descriptor& y) {
    return add(
        Descriptor(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC,
                 Descriptor(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
                     .set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, CUDNN_REDUCE_TENSOR_ADD)
                     .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
                     .finalize())
            .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x),
        CUDNN_ATTR_OPERATION_REDUCTION_YDESC, y);
  }

  Descriptor matmul(const Descriptor& a, const Descriptor& b, const Descriptor& y) {
    return add(Descriptor(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
                   .set(CUDNN_ATTR_OPERATION_MATMUL_DESC,
                        Descriptor(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
                            .set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
                            .finalize())
                   .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a)
                   .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b),
               CUDNN_ATTR_OPERATION_MATMUL_CDESC, y);
  }

  Descriptor reshape(const Descriptor& x, const Descriptor& y) {
    return add(Descriptor(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR).set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x),
               CUDNN_ATTR_OPERATION_RESHAPE_YDESC, y);
  }

  Descriptor add(Descriptor& operation, cudnnBackendAttributeName_t output, const Descriptor& y) {
    graph_.operations.push_back(operation.set(output, y).finalize());
    return y;
  }

  const Launch& launch_;
  CudnnGraph graph_;
};

}  // namespace

CudnnGraph attention_graph(const Launch& launch) {
  return launch.op == &kAttention ? forward_graph(launch) : GradientGraph(launch).build();
}

int64_t attention_workspace_bytes(const Launch& launch) {
  // The scores of a gradient that cudnn_takes_attention() allows fit in the base.
  return kBaseWorkspaceBytes + (launch.op == &kAttention ? 0 : row_sums_bytes(launch));
}

}  // namespace traind::gpu::cuda
