#pragma once

#include <filesystem>

namespace traind::onnx {

// Writes a hash of each file of the folder into a further file there, durably.
void write_checksums(const std::filesystem::path& folder);

// Throws kFailedPrecondition if a file's contents are no longer what they were. A folder without checksums passes.
void verify_checksums(const std::filesystem::path& folder);

}  // namespace traind::onnx
