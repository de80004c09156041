#pragma once

#include "engine/backends/cuda/cudnn_graph.h"
#include "engine/backends/cuda/imports.h"
#include "engine/backends/gpu/driver.h"

namespace traind::gpu::cuda {

// cuDNN's engines for convolution and attention. They are deterministic, accumulate in fp32, and never use TF32. This
// object must outlive its candidates and their kernels.
class Cudnn {
 public:
  static constexpr size_t kUsualCount = 6;

  // Opens the library and returns its version. Call it before constructing a Cudnn.
  static std::string load();

  // Uses the calling thread's current device.
  Cudnn(cudaStream_t stream, GpuFeatures disabled);

  // For a device that is described in cuDNN's JSON and need not be there. Its kernels can be built, but not run.
  explicit Cudnn(std::string_view device_properties);

  static int64_t workspace_bytes(const Launch& launch);

  // Returns at most `count` working candidates. A name ends in ":tc" if the engine uses tensor cores. Without
  // `may_compile`, the engines that cuDNN compiles for each shape, in about a second each, are left out.
  std::vector<Candidate> candidates(const Launch& launch, int64_t workspace_bytes, size_t count = kUsualCount,
                                    bool may_compile = true, const Wanted& wanted = nullptr) const;

  // Calls candidates() with its defaults. Throws, saying why, if a costly layer that should have candidates has none.
  std::vector<Candidate> offer(const Launch& launch, int64_t workspace_bytes, const Wanted& wanted) const;

  // Throws unless cuDNN has an engine for an ordinary convolution. This check is needed as cuDNN loads engines lazily.
  void expect_engines() const;

  // Describes the device in cuDNN's JSON format.
  std::string device_properties() const;

 private:
  bool takes(const Launch& launch) const;
  std::vector<Descriptor> suggest(const Descriptor& operations, cudnnBackendHeurMode_t mode) const;
  Descriptor plan(const Descriptor& configuration) const;

  GpuFeatures disabled_;
  // Exactly one of `handle_` and `absent_device_` is set.
  OWNED_IMPORTED(cudnnHandle_t, cudnnDestroy) handle_;
  std::optional<Descriptor> absent_device_;
};

}  // namespace traind::gpu::cuda
