#include "tests/stand_ins/settings.h"

#include <fmt/core.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

#include "base/environment.h"

namespace traind::stand_ins {
namespace {

struct Fault {
  std::string kind;
  int64_t use = 0;  // The one use that fails, counted from 1. With 0, all do.
};

std::map<std::string, Fault> read_faults() {
  std::map<std::string, Fault> faults;
  std::ifstream file(folder() / "faults");
  for (std::string line, name; std::getline(file, line);) {
    Fault fault;
    std::istringstream(line) >> name >> fault.kind >> fault.use;
    if (!fault.kind.empty()) faults[name] = fault;
  }
  return faults;
}

}  // namespace

const std::filesystem::path& folder() {
  static const std::filesystem::path path = [] {
    std::filesystem::path chosen = environment_variable("STAND_IN_FOLDER");
    if (chosen.empty()) chosen = std::filesystem::temp_directory_path() / fmt::format("traind-stand-ins-{}", getuid());
    std::filesystem::create_directories(chosen);
    return chosen;
  }();
  return path;
}

int64_t setting(const char* name, int64_t fallback) {
  int64_t value = 0;
  return std::ifstream(folder() / name) >> value ? value : fallback;
}

double time_setting(const char* name, double fallback) {
  double microseconds = 0;
  return std::ifstream(folder() / name) >> microseconds ? microseconds / 1e6 : fallback;
}

void count_launch() {
  static const bool is_counting = std::filesystem::exists(folder() / "launches");
  if (is_counting) std::ofstream(folder() / "launches", std::ios::app) << '.';
}

std::string next_fault(const std::string& name) {
  static const std::map<std::string, Fault> faults = read_faults();
  static const bool is_listing = std::filesystem::exists(folder() / "calls");
  static std::mutex mutex;
  static std::map<std::string, int64_t> uses;

  const std::scoped_lock lock(mutex);
  const int64_t use = ++uses[name];
  if (is_listing) std::ofstream(folder() / "calls", std::ios::app) << fmt::format("{} {}\n", name, use);
  const auto fault = faults.find(name);
  return fault != faults.end() && (fault->second.use == 0 || fault->second.use == use) ? fault->second.kind : "";
}

}  // namespace traind::stand_ins
