#pragma once

// What it takes to share a state directory between machines.

#include <filesystem>
#include <optional>
#include <string>

namespace traind {

// A daemon keeps its machine's name in this file of its state directory, from its start to its end.
inline constexpr const char* kHostFile = "host";

std::string host_name();

// Whether the path is on NFS or another file system that several machines may mount. Any of FUSE's may be one.
bool is_on_shared_file_system(const std::filesystem::path& path);

// The machine in the state directory's host file, unless that is this one. A killed daemon leaves the file behind.
std::optional<std::string> other_host_of(const std::filesystem::path& state_directory);

}  // namespace traind
