#pragma once

#include <cstdint>
#include <filesystem>

namespace traind {

inline constexpr int64_t kGpuCacheBytes = int64_t{1} << 30;

// Removes the least recently used of the compiled kernels and the tuner's choices in `cache`, until the rest fit. Each
// new shape, driver or version of traind adds some. What a GPU must not run, and its reserve, always stay.
void trim_gpu_cache(const std::filesystem::path& cache, int64_t most_bytes = kGpuCacheBytes);

}  // namespace traind
