#include "engine/backends/cuda/cudnn_graph.h"

#include "base/text.h"
#include "engine/backends/cuda/imports.h"
#include "engine/backends/cuda/operands.h"
#include "engine/backends/gpu/driver.h"

namespace traind::gpu::cuda {
namespace {

cudnnDataType_t data_type(DType dtype) {
  return dtype == DType::kF32 ? CUDNN_DATA_FLOAT : dtype == DType::kBF16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_HALF;
}

Descriptor tensor(int64_t id, DType dtype, const Layout& layout, int64_t alignment) {
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, data_type(dtype))
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, layout.shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, layout.strides)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, alignment);
}

// A broken installation is reported as "not supported" too, and must not pass for an engine's refusal of a shape.
bool is_refusal(cudnnStatus_t status) {
  constexpr std::array kBroken{
      CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE, CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING,
      CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER, CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART};
  return CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED && std::ranges::count(kBroken, status) == 0;
}

}  // namespace

void check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 1024> reason{};
  IMPORTED(cudnnGetLastErrorString)(reason.data(), reason.size());
  const std::string what =
      trimmed(fmt::format("{} failed: {} {}", call, IMPORTED(cudnnGetErrorString)(status), reason.data()));
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) throw Error(ErrorCode::kResourceExhausted, what);
  if (is_refusal(status)) throw Error(ErrorCode::kUnimplemented, what);
  throw DeviceError(what + "; install all of cuDNN 9's libraries for CUDA 13, or do without with --gpu-disable cudnn");
}

struct Descriptor::State {
  std::vector<Descriptor> kept;  // Destroyed after the descriptor that refers to them.
  OWNED_IMPORTED(cudnnBackendDescriptor_t, cudnnBackendDestroyDescriptor) descriptor;
};

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) : state_(std::make_shared<State>()) {
  CALL_IMPORTED(cudnnBackendCreateDescriptor, type, Into(state_->descriptor));
}

cudnnBackendDescriptor_t Descriptor::get() const { return state_->descriptor.get(); }

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, const Dims& values) {
  return set_array(name, CUDNN_TYPE_INT64, values.rank(), values.begin());
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& children) {
  std::vector<cudnnBackendDescriptor_t> handles;
  for (const Descriptor& child : children) {
    state_->kept.push_back(child);
    handles.push_back(child.get());
  }
  return set_array(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles.size(), static_cast<void*>(handles.data()));
}

Descriptor& Descriptor::set_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t count,
                                  const void* values) {
  CALL_IMPORTED(cudnnBackendSetAttribute, get(), name, type, static_cast<int64_t>(count), values);
  return *this;
}

Descriptor& Descriptor::finalize() {
  CALL_IMPORTED(cudnnBackendFinalize, get());
  return *this;
}

int64_t Descriptor::read_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t limit,
                               void* values) const {
  int64_t count = 0;
  CALL_IMPORTED(cudnnBackendGetAttribute, get(), name, type, limit, &count, values);
  return std::min(count, limit);
}

std::vector<Descriptor> Descriptor::read_children(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type,
                                                  int64_t limit) const {
  std::vector<Descriptor> children;
  std::vector<cudnnBackendDescriptor_t> handles(limit);
  for (cudnnBackendDescriptor_t& handle : handles) {
    handle = children.emplace_back(type).get();
    children.back().state_->kept.push_back(*this);
  }
  children.erase(
      children.begin() + read_array(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, limit, static_cast<void*>(handles.data())),
      children.end());
  return children;
}

Descriptor CudnnGraph::bind(const Launch& launch, const Argument& argument, const Dims& order) {
  const View& view = (argument.kind == Argument::kInput ? launch.inputs : launch.outputs)[argument.index];
  return bind(argument, view.dtype, permuted(view.layout, order), alignment_of(view, 16));
}

Descriptor CudnnGraph::bind(const Source& source, DType dtype, const Layout& layout, int64_t alignment) {
  ids.push_back(++tensor_count);
  sources.push_back(source);
  return tensor(ids.back(), dtype, layout, alignment)
      .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, std::holds_alternative<float>(source))
      .finalize();
}

Descriptor CudnnGraph::intermediate(DType dtype, const Layout& layout) {
  return tensor(++tensor_count, dtype, layout, 16)
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, true)
      .finalize();
}

Layout permuted(const Layout& layout, const Dims& order) {
  Layout result{.offset = layout.offset};
  for (const int axis : order) {
    result.shape.push_back(layout.shape[axis]);
    result.strides.push_back(layout.strides[axis]);
  }
  return result;
}

}  // namespace traind::gpu::cuda
