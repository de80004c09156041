#pragma once

#include <cstdint>

// The limits of one call that uploads files.
namespace traind {

inline constexpr int64_t kMaxUploadBytes = int64_t{1} << 30;  // Of each file.
inline constexpr int kMaxUploads = 1000;

}  // namespace traind
