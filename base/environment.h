#pragma once

#include <filesystem>
#include <string>

namespace traind {

// Returns the variable's value, or an empty string if it is not set.
std::string environment_variable(const char* name);

// $XDG_STATE_HOME/traind, else ~/.local/state/traind.
std::filesystem::path default_state_directory();

}  // namespace traind
