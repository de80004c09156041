#pragma once

// What a test tells the stand-ins, through files in their folder. docs/gpu-testing.md lists the files.

#include <filesystem>
#include <string>

namespace traind::stand_ins {

// $STAND_IN_FOLDER, else one in the temporary folder. Processes that share it share their GPUs.
const std::filesystem::path& folder();

// The number in the file of this name, as it is now, or `fallback` if there is no such file.
int64_t setting(const char* name, int64_t fallback);

// Counts one use of a function or an engine, and returns the kind of fault that is due at this use, or nothing.
std::string next_fault(const std::string& name);

}  // namespace traind::stand_ins
