#pragma once

#include "engine/runtime/backend.h"

namespace traind::cpu {

// A CPU kernel must be cheap to construct, since planning makes one just to ask for its workspace size.
class CpuKernel : public Kernel {
 public:
  virtual int64_t workspace_bytes() const { return 0; }

  // Does the set-up that only running needs. The launch that the kernel was made from must still exist.
  virtual void prepare() {}
};

using KernelPtr = std::unique_ptr<CpuKernel>;

KernelPtr make_fused(const Launch& launch);

// Max or average pooling, or the gradient of either.
KernelPtr make_pool(const Launch& launch);

// Any pass of a depthwise convolution. Returns null for other convolutions, and for shapes that it has no kernel for.
KernelPtr make_depthwise(const Launch& launch);

// Any pass of any convolution.
KernelPtr make_convolution(const Launch& launch);
KernelPtr make_matmul(const Launch& launch);

// Attention, or either of its gradients.
KernelPtr make_attention(const Launch& launch);

// A gather or its gradient.
KernelPtr make_gather(const Launch& launch);

}  // namespace traind::cpu
