#pragma once

#include "engine/backends/cuda/cudnn_graph.h"
#include "engine/backends/gpu/driver.h"
#include "engine/backends/gpu/vendor/api.h"

namespace traind::gpu::cuda {

// cuDNN's engines for convolution and attention. They are deterministic, sum in fp32, and never use TF32.
// It outlives its candidates and their kernels.
class Cudnn {
 public:
  // For this thread's device.
  explicit Cudnn(cudaStream_t stream);

  // For a device that is described in cuDNN's JSON and need not be there. Its kernels can be built, but not run.
  explicit Cudnn(std::string_view device_properties);

  static int64_t workspace_bytes(const Launch& launch);

  // At most `count`. Some engines compile for a second here. The name of one that uses tensor cores ends in ":tc".
  // Unless it `may_compile`, it leaves out the engines that cuDNN builds for each shape, in about a second each.
  std::vector<Candidate> candidates(const Launch& launch, int64_t workspace_bytes, size_t count = 6,
                                    bool may_compile = true) const;

 private:
  std::vector<Descriptor> suggest(const Descriptor& operations, cudnnBackendHeurMode_t mode) const;
  std::optional<Descriptor> plan(const Descriptor& configuration) const;

  // One of these is set.
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::optional<Descriptor> absent_device_;
};

}  // namespace traind::gpu::cuda
