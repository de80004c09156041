#pragma once

#include "engine/backends/gpu/disk_cache.h"
#include "traind/v1/job.pb.h"

namespace traind {

// What a GPU loses to a job beside its tensors. The defaults are for a GPU that has not been measured.
struct GpuReserve {
  int64_t context_bytes = 640 << 20;   // The context, and the libraries' handles.
  int64_t library_bytes = 384 << 20;   // The libraries' kernels, which are loaded at their first use.
  int64_t exchange_bytes = 768 << 20;  // NCCL's buffers and kernels, in a job of several ranks.
  std::optional<int64_t> fixed_bytes;  // --gpu-reserve, in place of all of these.

  // For a job that loads so many kernels of its own.
  int64_t total(int64_t kernels, int ranks) const;
};

// Where in the daemon's cache the GPU back end keeps what it compiles and finds out. Empty if `cache` is.
std::filesystem::path gpu_cache_folder(const std::filesystem::path& cache);

// What has been measured of one model of GPU, with one set of versions of the driver and the libraries.
class KeptReserve {
 public:
  using Part = int64_t GpuReserve::*;

  KeptReserve(const v1::Gpu& gpu, const std::filesystem::path& cache);

  // For planning.
  const GpuReserve& reserve() const { return reserve_; }

  void keep_context(int64_t bytes) const;

  // Records that a part took `excess` bytes more than reserve() gave it. Another program that takes memory at the same
  // moment looks the same, so later plans grow only if two measurements in a row on one kind of occasion agree. Returns
  // whether they do now.
  bool note_excess(Part part, std::string_view occasion, int64_t excess) const;

 private:
  int64_t find(std::string_view name) const;
  void store(std::string_view name, int64_t bytes) const;

  gpu::DiskCache cache_;
  std::string key_;
  GpuReserve reserve_;
};

}  // namespace traind
