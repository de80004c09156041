#pragma once

#include "engine/backends/cuda/cudnn_graph.h"
#include "engine/backends/cuda/imports.h"
#include "engine/backends/gpu/driver.h"

namespace traind::gpu::cuda {

// cuDNN's engines for convolution and attention. They are deterministic, sum in fp32, and never use TF32.
// It outlives its candidates and their kernels.
class Cudnn {
 public:
  static constexpr size_t kUsualCount = 6;

  // Opens the library, which must come first, and returns its version.
  static std::string load();

  // For this thread's device.
  Cudnn(cudaStream_t stream, GpuFeatures disabled);

  // For a device that is described in cuDNN's JSON and need not be there. Its kernels can be built, but not run.
  explicit Cudnn(std::string_view device_properties);

  static int64_t workspace_bytes(const Launch& launch);

  // At most `count`. The name of one that uses tensor cores ends in ":tc". Unless it `may_compile`, it leaves out the
  // engines that cuDNN builds for each shape, in about a second each.
  std::vector<Candidate> candidates(const Launch& launch, int64_t workspace_bytes, size_t count = kUsualCount,
                                    bool may_compile = true, const Wanted& wanted = nullptr) const;

  // The usual candidates. Throws, saying why, if there are none for a costly layer that should have some.
  std::vector<Candidate> offer(const Launch& launch, int64_t workspace_bytes, const Wanted& wanted) const;

  // cuDNN loads its engines only when it is asked for one. This throws unless it has any for an ordinary convolution.
  void expect_engines() const;

  // In cuDNN's JSON.
  std::string device_properties() const;

 private:
  bool takes(const Launch& launch) const;
  std::vector<Descriptor> suggest(const Descriptor& operations, cudnnBackendHeurMode_t mode) const;
  Descriptor plan(const Descriptor& configuration) const;

  GpuFeatures disabled_;
  // One of these is set.
  OWNED_IMPORTED(cudnnHandle_t, cudnnDestroy) handle_;
  std::optional<Descriptor> absent_device_;
};

}  // namespace traind::gpu::cuda
