#include "base/environment.h"

#include <cstdlib>

#include "base/error.h"

namespace traind {

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::filesystem::path default_state_directory() {
  const std::string state_home = environment_variable("XDG_STATE_HOME");
  if (!state_home.empty()) return std::filesystem::path(state_home) / "traind";
  const std::string home = environment_variable("HOME");
  if (home.empty()) refuse("neither XDG_STATE_HOME nor HOME is set; give --state-dir");
  return std::filesystem::path(home) / ".local/state/traind";
}

}  // namespace traind
