#include "engine/backends/cuda/cublas.h"

#include "base/error.h"
#include "engine/backends/cuda/operands.h"
#include "engine/ops/convolution.h"
#include "engine/ops/matmul.h"

namespace traind::gpu::cuda {
namespace {

constexpr int kMaxCandidates = 6;

void check(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const std::string what = fmt::format("{} failed: {}", call, IMPORTED(cublasLtGetStatusString)(status));
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw Error(ErrorCode::kResourceExhausted, what);
  throw DeviceError(what + "; update cuBLASLt, or do without it with --gpu-disable cublaslt");
}

// A matrix whose columns are contiguous, as cuBLAS expects.
struct ColumnMajor {
  int64_t rows;
  int64_t columns;
  int64_t leading;  // From one column to the next.
};

// cuBLAS is column-major, so it is given c^T = b^T a^T. This is one of those transposes.
struct Factor {
  int input;  // The index of the launch's input.
  ColumnMajor stored;
  cublasOperation_t operation;
};

struct Product {
  Factor left;
  Factor right;
  ColumnMajor result;
};

std::optional<Factor> transpose_of(int input, const Layout& matrix) {
  for (const int inner : {1, 0}) {
    const int64_t rows = matrix.shape[inner];
    const int64_t columns = matrix.shape[1 - inner];
    const int64_t leading = columns == 1 ? rows : matrix.strides[1 - inner];
    if ((rows == 1 || matrix.strides[inner] == 1) && leading >= rows) {
      return Factor{input, {rows, columns, leading}, inner == 1 ? CUBLAS_OP_N : CUBLAS_OP_T};
    }
  }
  return std::nullopt;
}

// Describes the product a * b, where `a` is in the launch's input number `a_input` and `b` is in the other.
std::optional<Product> product_of(const Layout& a, const Layout& b, int a_input = 0) {
  const std::optional<Factor> left = transpose_of(1 - a_input, b);
  const std::optional<Factor> right = transpose_of(a_input, a);
  if (!left || !right) return std::nullopt;
  return Product{*left, *right, {b.shape[1], a.shape[0], b.shape[1]}};
}

std::optional<Product> as_product(const Launch& launch) {
  if (launch.op == &kMatmul) return product_of(launch.inputs[0].layout, launch.inputs[1].layout);

  const auto* conv = std::any_cast<Convolution>(&launch.attributes);
  if (!conv || !conv->window.is_pointwise() || conv->groups != 1) return std::nullopt;
  const auto [window, pixels, in, out, groups] = conv->flattened();
  const auto plain = [](int64_t rows, int64_t columns) { return Layout::dense({rows, columns}); };
  const auto transposed = [](int64_t rows, int64_t columns) { return Layout{{columns, rows}, {1, columns}}; };
  if (launch.op == &kConv) return product_of(plain(pixels, in), transposed(out, in));
  if (launch.op == &kConvInputGradient) return product_of(plain(pixels, out), plain(out, in));
  return product_of(transposed(pixels, out), plain(pixels, in), 1);
}

// What all of a launch's candidates share.
struct Descriptors {
  using Matrix = OWNED_IMPORTED(cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy);

  Descriptors(const Product& product, DType dtype) : product(product) {
    CALL_IMPORTED(cublasLtMatmulDescCreate, Into(operation), CUBLAS_COMPUTE_32F, CUDA_R_32F);
    for (const auto& [attribute, value] : {std::pair(CUBLASLT_MATMUL_DESC_TRANSA, int32_t{product.left.operation}),
                                           std::pair(CUBLASLT_MATMUL_DESC_TRANSB, int32_t{product.right.operation})}) {
      CALL_IMPORTED(cublasLtMatmulDescSetAttribute, operation.get(), attribute, &value, sizeof value);
    }
    const cudaDataType type = dtype == DType::kF32 ? CUDA_R_32F : dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_16F;
    const auto describe = [&](Matrix& matrix, const ColumnMajor& stored) {
      CALL_IMPORTED(cublasLtMatrixLayoutCreate, Into(matrix), type, stored.rows, stored.columns, stored.leading);
    };
    describe(left, product.left.stored);
    describe(right, product.right.stored);
    describe(result, product.result);
  }

  Product product;
  OWNED_IMPORTED(cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy) operation;
  Matrix left;
  Matrix right;
  Matrix result;
};

class MatmulKernel final : public Kernel {
 public:
  MatmulKernel(cublasLtHandle_t handle, cudaStream_t stream, std::shared_ptr<const Descriptors> descriptors,
               const cublasLtMatmulHeuristicResult_t& choice)
      : handle_(handle), stream_(stream), descriptors_(std::move(descriptors)), choice_(choice) {}

  void run(const Addresses& addresses) override {
    const auto& [product, operation, left, right, result] = *descriptors_;
    const float one = 1;
    const float zero = 0;
    CALL_IMPORTED(cublasLtMatmul, handle_, operation.get(), &one, addresses.inputs[product.left.input], left.get(),
                  addresses.inputs[product.right.input], right.get(), &zero, addresses.outputs[0], result.get(),
                  addresses.outputs[0], result.get(), &choice_.algo, addresses.workspace, choice_.workspaceSize,
                  stream_);
  }

 private:
  cublasLtHandle_t handle_;
  cudaStream_t stream_;
  std::shared_ptr<const Descriptors> descriptors_;
  cublasLtMatmulHeuristicResult_t choice_;
};

auto preference_for(const Launch& launch, const Product& product, int64_t workspace_bytes, bool uses_tensor_cores) {
  OWNED_IMPORTED(cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy) preference;
  CALL_IMPORTED(cublasLtMatmulPreferenceCreate, Into(preference));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    CALL_IMPORTED(cublasLtMatmulPreferenceSetAttribute, preference.get(), attribute, &value, sizeof value);
  };
  const auto alignment = [](const View& view) { return static_cast<uint32_t>(alignment_of(view, 256)); };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(workspace_bytes));
  if (!uses_tensor_cores) set(CUBLASLT_MATMUL_PREF_IMPL_MASK, uint64_t{~CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK});
  // The other schemes round the parts of a split sum to the output's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(launch.inputs[product.left.input]));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(launch.inputs[product.right.input]));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(launch.outputs[0]));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(launch.outputs[0]));
  return preference;
}

std::string name_of(const cublasLtMatmulAlgo_t& algorithm) {
  std::string name = "cublasLt";
  const auto append = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, auto value) {
    size_t written = 0;
    CALL_IMPORTED(cublasLtMatmulAlgoConfigGetAttribute, &algorithm, attribute, &value, sizeof value, &written);
    name += fmt::format(":{}", value);
  };
  for (const auto attribute : {CUBLASLT_ALGO_CONFIG_ID, CUBLASLT_ALGO_CONFIG_TILE_ID, CUBLASLT_ALGO_CONFIG_STAGES_ID,
                               CUBLASLT_ALGO_CONFIG_SPLITK_NUM, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME,
                               CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION}) {
    append(attribute, int32_t{});
  }
  append(CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, uint16_t{});
  append(CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, uint16_t{});
  return name;
}

}  // namespace

std::string Cublas::load() {
  open_library("libcublasLt.so.13");
  const size_t version = IMPORTED(cublasLtGetVersion)();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

Cublas::Cublas(cudaStream_t stream, const GpuFeatures& disabled)
    : stream_(stream), uses_tensor_cores_(!disabled.contains("matrix")) {
  CALL_IMPORTED(cublasLtCreate, Into(handle_));
}

int64_t Cublas::workspace_bytes(const Launch& launch) { return as_product(launch) ? kBaseWorkspaceBytes : 0; }

std::vector<Candidate> Cublas::candidates(const Launch& launch, int64_t workspace_bytes, const Wanted& wanted) const {
  const std::optional<Product> product = as_product(launch);
  if (!product) return {};
  const auto descriptors = std::make_shared<const Descriptors>(*product, launch.outputs[0].dtype);

  std::array<cublasLtMatmulHeuristicResult_t, kMaxCandidates> choices{};
  int count = 0;
  const cublasStatus_t status = IMPORTED(cublasLtMatmulAlgoGetHeuristic)(
      handle_.get(), descriptors->operation.get(), descriptors->left.get(), descriptors->right.get(),
      descriptors->result.get(), descriptors->result.get(),
      preference_for(launch, *product, workspace_bytes, uses_tensor_cores_).get(), kMaxCandidates, choices.data(),
      &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  check(status, "cublasLtMatmulAlgoGetHeuristic");

  std::vector<Candidate> result;
  for (const auto& choice : std::span(choices).first(count)) {
    if (choice.state != CUBLAS_STATUS_SUCCESS) continue;
    const std::string name = name_of(choice.algo);
    if (!wanted(name)) continue;
    result.push_back({name, [this, descriptors, choice] {
                        return std::make_unique<MatmulKernel>(handle_.get(), stream_, descriptors, choice);
                      }});
  }
  return result;
}

}  // namespace traind::gpu::cuda
