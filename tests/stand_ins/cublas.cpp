// cuBLASLt's plain products.

#include <cublasLt.h>

#include <cstring>
#include <utility>

#include "tests/stand_ins/context.h"
#include "tests/stand_ins/settings.h"
#include "tests/stand_ins/tensor.h"

namespace traind::stand_ins::cublas {
namespace {

// In the order of their speed, fastest first.
enum Algorithm : uint64_t {
  kAtomic,       // Splits the sum, and adds its parts in any order.
  kTensorCores,  // Is for 16-bit types, and needs a workspace and matrices that are aligned to 16 bytes.
  kPlain,
};

constexpr size_t kTensorCoreWorkspaceBytes = 64 << 10;

struct Handle {};

// Settings, each of a fixed size.
struct Attributes {
  void set(int name, const void* value, size_t size) {
    require(sizes.contains(name), "attribute {} is not modelled", name);
    require(size == sizes[name], "attribute {} has {} bytes, not {}", name, sizes[name], size);
    std::memcpy(&(values[name] = 0), value, size);
  }

  uint64_t get(int name, uint64_t fallback) const { return values.contains(name) ? values.at(name) : fallback; }

  std::map<int, size_t> sizes;
  std::map<int, uint64_t> values;
};

Handles<Handle> handles("handle");
Handles<Attributes> operations("matmul descriptor");
Handles<Attributes> preferences("preference");
Handles<Tensor> layouts("matrix layout");

cublasStatus_t answer(const char* function, const std::function<void()>& body) {
  const std::optional<Failure> failure = attempt(function, body);
  if (!failure) return CUBLAS_STATUS_SUCCESS;
  switch (failure->cause) {
    case Cause::kMisuse: return CUBLAS_STATUS_INVALID_VALUE;
    case Cause::kNoMemory: return CUBLAS_STATUS_ALLOC_FAILED;
    case Cause::kLostContext: return CUBLAS_STATUS_EXECUTION_FAILED;
    default: return CUBLAS_STATUS_INTERNAL_ERROR;
  }
}

// d = alpha a b + beta c, with a and b as they are after any transposition.
struct Product {
  Product(cublasLtMatmulDesc_t operation, const std::array<cublasLtMatrixLayout_t, 4>& matrices)
      : a(factor(operation, CUBLASLT_MATMUL_DESC_TRANSA, matrices[0])),
        b(factor(operation, CUBLASLT_MATMUL_DESC_TRANSB, matrices[1])),
        c(*layouts.find(matrices[2])),
        d(*layouts.find(matrices[3])) {
    require(a.extents[1] == b.extents[0] && d.extents == Extents{a.extents[0], b.extents[1]} && c.extents == d.extents,
            "the matrices' shapes do not agree");
    require(a.dtype == b.dtype && c.dtype == d.dtype, "the matrices' types do not agree");
  }

  static Tensor factor(cublasLtMatmulDesc_t operation, int attribute, cublasLtMatrixLayout_t matrix) {
    const bool is_transposed = operations.find(operation)->get(attribute, CUBLAS_OP_N) != CUBLAS_OP_N;
    return layouts.find(matrix)->permuted(is_transposed ? std::vector{1, 0} : std::vector{0, 1});
  }

  Tensor a, b, c, d;
};

std::vector<Algorithm> suggest(const Product& product, const Attributes& preference) {
  std::vector<Algorithm> algorithms;
  if ((preference.get(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, ~0ULL) & CUBLASLT_REDUCTION_SCHEME_INPLACE) != 0) {
    algorithms.push_back(kAtomic);
  }
  const auto is_aligned = [&](int attribute) { return preference.get(attribute, 256) % 16 == 0; };
  if (product.a.dtype != DType::kF32 && is_aligned(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES) &&
      is_aligned(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES) &&
      is_aligned(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES) &&
      preference.get(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 0) >= kTensorCoreWorkspaceBytes &&
      (preference.get(CUBLASLT_MATMUL_PREF_IMPL_MASK, ~0ULL) & CUBLASLT_NUMERICAL_IMPL_FLAGS_HMMA) != 0) {
    algorithms.push_back(kTensorCores);
  }
  algorithms.push_back(kPlain);
  return algorithms;
}

// The arguments of one cublasLtMatmul.
struct Call {
  void run(const std::string& fault) const {
    suffer(fault);
    if (algorithm == kTensorCores) scribble(workspace, kTensorCoreWorkspaceBytes);
    const Values left = product.a.load(a);
    Values result(product.d.count());
    multiply(left.data(), product.b.load(b).data(), result.data(), product.a.extents[0], product.a.extents[1],
             product.b.extents[1]);
    const Values earlier = beta == 0 ? Values(result.size()) : product.c.load(c);
    for (size_t at = 0; at < result.size(); ++at) result[at] = alpha * result[at] + beta * earlier[at];
    if (algorithm == kAtomic) jitter(result);
    spoil(fault, left, result);
    product.d.store(result, d);
  }

  Work work() const {
    Work work{.name = fmt::format("cublasLt:{}", static_cast<int>(algorithm)),
              .accesses = {{a, product.a.bytes(), false}, {b, product.b.bytes(), false}, {d, product.d.bytes(), true}},
              .seconds = time_setting("library_us", 5e-7 * static_cast<double>(1 + algorithm))};
    if (algorithm == kTensorCores) {
      for (const Access& access : work.accesses) {
        require(reinterpret_cast<uintptr_t>(access.start) % 16 == 0,
                "a matrix is less aligned than its preference said");
      }
      require(workspace_bytes >= kTensorCoreWorkspaceBytes, "the workspace is smaller than the algorithm needs");
      require(reinterpret_cast<uintptr_t>(workspace) % 256 == 0, "the workspace is not aligned to 256 bytes");
      work.accesses.push_back({workspace, static_cast<int64_t>(workspace_bytes), true});
    }
    const std::string fault = next_fault(work.name);
    if (fault != "hang") suffer(fault);
    work.run = std::bind_front(&Call::run, *this, fault);
    return work;
  }

  Product product;
  Algorithm algorithm;
  float alpha, beta;
  const void *a, *b, *c;
  void *d, *workspace;
  size_t workspace_bytes;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_INVALID_VALUE) return "invalid value";
  return status == CUBLAS_STATUS_EXECUTION_FAILED ? "execution failed" : "internal error";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return answer(__func__, [&] {
    current(Vendor::kNvidia).forbid_in_capture();
    handles.add(handle, std::make_shared<Handle>());
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return answer(__func__, [&] { handles.release(handle); });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return answer(__func__, [&] {
    require(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F, "only full fp32 arithmetic is modelled");
    operations.add(handle, std::make_shared<Attributes>(
                               Attributes{{{CUBLASLT_MATMUL_DESC_TRANSA, 4}, {CUBLASLT_MATMUL_DESC_TRANSB, 4}}}));
  });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t size) {
  return answer(__func__, [&] { operations.find(handle)->set(name, value, size); });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
  return answer(__func__, [&] { operations.release(handle); });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  return answer(__func__, [&] {
    require(type == CUDA_R_32F || type == CUDA_R_16BF || type == CUDA_R_16F, "the type is not modelled");
    require(std::cmp_greater_equal(leading, rows), "the leading dimension is less than the number of rows");
    const DType dtype = type == CUDA_R_32F ? DType::kF32 : type == CUDA_R_16BF ? DType::kBF16 : DType::kF16;
    layouts.add(handle, std::make_shared<Tensor>(
                            Tensor{dtype, {static_cast<int64_t>(rows), static_cast<int64_t>(columns)}, {1, leading}}));
  });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  return answer(__func__, [&] { layouts.release(handle); });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) {
  return answer(__func__, [&] {
    preferences.add(handle,
                    std::make_shared<Attributes>(Attributes{{{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 8},
                                                             {CUBLASLT_MATMUL_PREF_IMPL_MASK, 8},
                                                             {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 4},
                                                             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 4},
                                                             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 4},
                                                             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 4},
                                                             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 4}}}));
  });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void* value,
                                                    size_t size) {
  return answer(__func__, [&] { preferences.find(handle)->set(name, value, size); });
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
  return answer(__func__, [&] { preferences.release(handle); });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int limit,
                                              cublasLtMatmulHeuristicResult_t* results, int* count) {
  return answer(__func__, [&] {
    handles.find(handle);
    *count = 0;
    for (const Algorithm algorithm : suggest(Product(operation, {a, b, c, d}), *preferences.find(preference))) {
      if (*count == limit) return;
      results[(*count)++] = {
          {{algorithm}}, algorithm == kTensorCores ? kTensorCoreWorkspaceBytes : 0, CUBLAS_STATUS_SUCCESS};
    }
  });
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t name, void* value, size_t size,
                                                    size_t* written) {
  return answer(__func__, [&] {
    const bool is_short = name == CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID || name == CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID;
    *written = is_short ? 2 : 4;
    require(size == *written, "attribute {} has {} bytes, not {}", static_cast<int>(name), *written, size);
    const uint64_t number = name == CUBLASLT_ALGO_CONFIG_ID ? algorithm->data[0] : 0;
    std::memcpy(value, &number, size);
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream_handle) {
  return answer(__func__, [&] {
    handles.find(handle);
    const auto stream = streams().find(stream_handle);
    const Call call{Product(operation, {a_layout, b_layout, c_layout, d_layout}),
                    static_cast<Algorithm>(algorithm->data[0]),
                    *static_cast<const float*>(alpha),
                    *static_cast<const float*>(beta),
                    a,
                    b,
                    c,
                    d,
                    workspace,
                    workspace_bytes};
    stream->context.load_kernels_of("cuBLASLt");
    stream->context.launch(*stream, call.work());
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace traind::stand_ins::cublas
