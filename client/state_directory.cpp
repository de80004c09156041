#include "client/state_directory.h"

#include <fcntl.h>
#include <google/protobuf/struct.pb.h>
#include <sys/file.h>

#include <chrono>
#include <thread>

#include "base/address.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"
#include "base/host.h"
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
  return lock && ::flock(lock->descriptor(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

std::string address_from_elsewhere(const std::string& listening, const std::string& host) {
  Address address = Address::parse(listening);
  if (address.host.starts_with("127.") || address.host == "[::1]" || address.host == "localhost") return "";
  if (address.host == "0.0.0.0" || address.host == "[::]") address.host = host;
  return address.text();
}

LocalDaemon read_announcement(const File& file) {
  google::protobuf::Struct announcement;
  from_json(file.read_all(), announcement);
  auto& fields = *announcement.mutable_fields();
  LocalDaemon daemon{.address = fields["grpc"].string_value(),
                     .is_private = fields["private"].bool_value(),
                     .certificate = fields["certificate"].string_value()};
  // Older daemons name no host.
  if (const std::string& host = fields["host"].string_value(); !host.empty() && host != host_name()) {
    daemon.other_host = host;
    daemon.address = address_from_elsewhere(daemon.address, host);
  }
  return daemon;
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
  // The lock of a daemon on another machine may not be seen from here.
  const std::optional<std::string> host = other_host_of(state_directory);
  if (!host || !is_on_shared_file_system(state_directory)) return std::nullopt;
  const auto file = open_if_present(state_directory / "daemon.json");
  LocalDaemon daemon = file ? read_announcement(*file) : LocalDaemon();
  daemon.other_host = *host;
  return daemon;
}

void refuse_other_host(const LocalDaemon& daemon, const fs::path& state_directory) {
  const std::string way = daemon.address.empty() ? "Run trainctl there, or reach a daemon with --address"
                                                 : "Reach it with --address " + daemon.address;
  fail(ErrorCode::kUnavailable,
       "{} is in use by a daemon on {}, and this is {}. {}, or give another --state-dir. If none runs there, remove {}",
       state_directory.string(), daemon.other_host, host_name(), way, (state_directory / kHostFile).string());
}

std::string find_token(const fs::path& state_directory) {
  std::string token = environment_variable("TRAIND_TOKEN");
  if (token.empty()) {
    if (const auto file = open_if_present(state_directory / "token")) token = file->read_all();
  }
  return trimmed(token);
}

}  // namespace traind
