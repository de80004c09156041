#pragma once

namespace traind {

// The name of the daemon's own token. No other token can have it.
inline constexpr const char* kAdminName = "admin";

// Each role may do all that the ones before it may.
enum class Role { kViewer, kMember, kAdmin };

}  // namespace traind
