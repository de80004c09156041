#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

namespace traind::onnx {

// An ONNX file that is ready to be written. Its weights are still on disk, and pass through memory one at a time.
struct Export {
  // The most memory that it holds, also while it writes.
  int64_t bytes = 0;
  // Writes a new file. After a failure the partial file is the caller's to remove.
  std::function<void(const std::filesystem::path&)> write;
};

}  // namespace traind::onnx
