#pragma once

// A launch in the terms of cuDNN's graph API. Nothing here needs a device.

#include <cudnn_graph.h>

#include <memory>
#include <variant>

#include "engine/backends/gpu/recipe.h"

namespace traind::gpu::cuda {

// Throws with cuDNN's own explanation unless `status` is success. An unsupported request throws kUnimplemented.
void check(cudnnStatus_t status, const char* call);

// A shared reference to a descriptor, which keeps alive the descriptors that it was given.
class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type);

  cudnnBackendDescriptor_t get() const;

  template <typename Element>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const Element& value) {
    return set_array(name, type, 1, static_cast<const void*>(&value));
  }
  Descriptor& set(cudnnBackendAttributeName_t name, const Dims& values);
  Descriptor& set(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& children);
  Descriptor& set(cudnnBackendAttributeName_t name, const Descriptor& child) { return set(name, std::vector{child}); }
  Descriptor& set_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t count,
                        const void* values);
  Descriptor& finalize();

  // Reads up to `limit` values of an attribute.
  template <typename Element>
  std::vector<Element> read(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t limit) const {
    std::vector<Element> values(limit);
    values.resize(read_array(name, type, limit, values.data()));
    return values;
  }
  int64_t read_integer(cudnnBackendAttributeName_t name) const {
    return read<int64_t>(name, CUDNN_TYPE_INT64, 1).at(0);
  }
  std::vector<Descriptor> read_children(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type,
                                        int64_t limit) const;

 private:
  struct State;

  int64_t read_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t limit,
                     void* values) const;

  std::shared_ptr<State> state_;
};

// Operations, and where their tensors are when they run.
struct CudnnGraph {
  // A tensor is in device memory, or is a number that is passed by value.
  using Source = std::variant<Argument, float>;

  // `order` lists the view's axes as cuDNN wants them.
  Descriptor bind(const Launch& launch, const Argument& argument, const Dims& order);
  Descriptor bind(const Source& source, DType dtype, const Layout& layout, int64_t alignment = 16);

  // Declares a virtual tensor: a value between two operations, which needs no memory from us.
  Descriptor intermediate(DType dtype, const Layout& layout);

  std::vector<Descriptor> operations;
  std::vector<int64_t> ids;     // The ids of the bound tensors.
  std::vector<Source> sources;  // The source of each entry of `ids`.
  int64_t reserved_bytes = 0;   // Bytes at the start of the workspace that hold bound tensors. The engine has the rest.
  int64_t tensor_count = 0;
};

Layout permuted(const Layout& layout, const Dims& order);

// The next two functions take any of a convolution's three passes.
CudnnGraph convolution_graph(const Launch& launch);
int64_t convolution_workspace_bytes(const Launch& launch);

// The next two functions take a launch of which cudnn_takes_attention() holds.
CudnnGraph attention_graph(const Launch& launch);
int64_t attention_workspace_bytes(const Launch& launch);

}  // namespace traind::gpu::cuda
