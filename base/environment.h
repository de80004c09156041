#pragma once

#include <filesystem>
#include <string>

namespace traind {

// Empty if it is not set.
std::string environment_variable(const char* name);

// $XDG_STATE_HOME/traind, else ~/.local/state/traind.
std::filesystem::path default_state_directory();

}  // namespace traind
