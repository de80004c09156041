#include "client/state_directory.h"

#include <fcntl.h>
#include <google/protobuf/struct.pb.h>
#include <sys/file.h>

#include <chrono>
#include <thread>

#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "proto/json.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A daemon holds its lock while it looks for GPUs, which may take two minutes.
constexpr auto kStartTimeout = 150s;

std::optional<File> open_if_present(const fs::path& path) {
  try {
    return File::open(path, O_RDONLY);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    return std::nullopt;
  }
}

bool is_held(const fs::path& state_directory) {
  const auto lock = open_if_present(state_directory / "lock");
  return lock && ::flock(lock->descriptor(), LOCK_SH | LOCK_NB) != 0;
}

LocalDaemon read_announcement(const File& file) {
  google::protobuf::Struct announcement;
  from_json(file.read_all(), announcement);
  auto& fields = *announcement.mutable_fields();
  return {.address = fields["grpc"].string_value(),
          .is_private = fields["private"].bool_value(),
          .certificate = fields["certificate"].string_value()};
}

}  // namespace

std::optional<LocalDaemon> find_daemon(const fs::path& state_directory) {
  const auto deadline = std::chrono::steady_clock::now() + kStartTimeout;
  while (is_held(state_directory)) {
    if (const auto file = open_if_present(state_directory / "daemon.json")) return read_announcement(*file);
    if (std::chrono::steady_clock::now() > deadline) {
      fail(ErrorCode::kUnavailable, "a daemon holds {}, but has not listened for {} s", state_directory.string(),
           kStartTimeout.count());
    }
    std::this_thread::sleep_for(20ms);
  }
  return std::nullopt;
}

std::string find_token(const fs::path& state_directory) {
  std::string token = environment_variable("TRAIND_TOKEN");
  if (token.empty()) {
    if (const auto file = open_if_present(state_directory / "token")) token = file->read_all();
  }
  return trimmed(token);
}

}  // namespace traind
