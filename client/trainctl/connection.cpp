#include "client/trainctl/connection.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cstdlib>
#include <thread>

#include "base/environment.h"
#include "base/file.h"
#include "client/trainctl/terminal.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kDefaultAddress = "127.0.0.1:7070";
constexpr auto kRestartTimeout = 30s;
constexpr auto kStartGrace = 1000ms;
constexpr auto kPollInterval = 200ms;

// Only one trainctl at a time looks for a daemon and starts one.
File take_turn(const fs::path& state_directory) {
  std::error_code error;
  if (fs::create_directories(state_directory, error)) fs::permissions(state_directory, fs::perms::owner_all, error);
  if (error) refuse("cannot use {} as the state directory: {}", state_directory.string(), error.message());
  File folder = File::open(state_directory, O_RDONLY | O_DIRECTORY);
  ::flock(folder.descriptor(),
          LOCK_EX);  // If the file system cannot, the daemon's own lock still keeps a second one out.
  return folder;
}

// In `traind & trainctl submit`, the daemon may not have taken its lock yet.
std::optional<LocalDaemon> await_lasting_daemon(const fs::path& state_directory) {
  const auto deadline = std::chrono::steady_clock::now() + kStartGrace;
  std::optional<LocalDaemon> daemon = find_daemon(state_directory);
  while ((!daemon || daemon->is_private) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(kStartGrace / 50);
    daemon = find_daemon(state_directory);
  }
  return daemon;
}

PrivateDaemon::Mode mode_for(Purpose purpose) {
  if (purpose == Purpose::kRun || purpose == Purpose::kWait) return PrivateDaemon::Mode::kRunsQueue;
  return purpose == Purpose::kQuery ? PrivateDaemon::Mode::kRecordsOnly : PrivateDaemon::Mode::kIdle;
}

Trust trust_of(const Location& location) {
  const std::string file =
      location.issuers_file.empty() ? environment_variable("TRAIND_TLS_CA") : location.issuers_file;
  if (file.empty()) return {location.uses_tls ? Trust::kIssuers : Trust::kNoTls};
  Trust trust{Trust::kIssuers, File::open(file, O_RDONLY).read_all()};
  if (trust.pem.find("-----BEGIN CERTIFICATE-----") == std::string::npos)
    refuse("{} holds no certificate in PEM", file);
  return trust;
}

}  // namespace

Connection::Connection(const Location& location, Purpose purpose, std::vector<fs::path> data_roots)
    : named_address_(location.address.empty() ? environment_variable("TRAIND_ADDRESS") : location.address),
      named_trust_(trust_of(location)),
      state_directory_(location.state_directory),
      is_default_state_directory_(location.state_directory.empty()),
      purpose_(purpose),
      data_roots_(std::move(data_roots)) {
  // With an address and a token given, trainctl works where there is no home directory.
  const bool needs_state_directory = named_address_.empty() || environment_variable("TRAIND_TOKEN").empty();
  if (is_default_state_directory_ && needs_state_directory) state_directory_ = default_state_directory();
  connect();
}

void Connection::connect() {
  if (!named_address_.empty()) {
    const bool may_be_local = named_trust_.kind == Trust::kNoTls && !state_directory_.empty();
    const std::optional<LocalDaemon> daemon = may_be_local ? find_daemon(state_directory_) : std::nullopt;
    return daemon && daemon->address == named_address_ ? attach(*daemon) : attach(named_address_, named_trust_);
  }
  if (connect_to_default_port() || connect_or_start()) return;
  print_note("waiting for another trainctl to finish with {}; start traind to queue jobs side by side",
             state_directory_.string());
  while (!connect_or_start()) std::this_thread::sleep_for(kPollInterval);
}

// Finds a daemon that keeps its state elsewhere, such as a system service. Only $TRAIND_TOKEN could open it.
bool Connection::connect_to_default_port() {
  if (!is_default_state_directory_ || environment_variable("TRAIND_TOKEN").empty()) return false;
  if (const auto daemon = find_daemon(state_directory_); daemon && daemon->other_host.empty()) return false;
  attach(kDefaultAddress, named_trust_);
  if (!client_->is_reachable()) return false;
  named_address_ = kDefaultAddress;
  return true;
}

// Returns false if another trainctl's private daemon holds the state directory and cannot be shared.
bool Connection::connect_or_start() {
  const bool may_start = purpose_ != Purpose::kSubmit && purpose_ != Purpose::kResume;
  const File turn = may_start ? take_turn(state_directory_) : File();
  const std::optional<LocalDaemon> daemon =
      may_start ? find_daemon(state_directory_) : await_lasting_daemon(state_directory_);
  if (daemon && !daemon->other_host.empty()) refuse_other_host(*daemon, state_directory_);
  const bool can_share = purpose_ != Purpose::kPlan && purpose_ != Purpose::kRun && purpose_ != Purpose::kSubmit;
  is_shared_ = daemon && daemon->is_private && can_share;
  if (daemon && (!daemon->is_private || can_share)) {
    attach(*daemon);
    return true;
  }
  if (!may_start) {
    fail(ErrorCode::kUnavailable, "no daemon is running on {}{}. Start one with `traind{}`, {}",
         state_directory_.string(), daemon ? ", but for another trainctl's private one" : "",
         is_default_state_directory_ ? "" : " --state-dir " + state_directory_.string(),
         purpose_ == Purpose::kSubmit ? "name one with --address, or train without one: `trainctl run JOB.json`"
                                      : "or name one with --address");
  }
  if (daemon && purpose_ == Purpose::kRun) return false;
  if (daemon) state_directory_ = scratch_.emplace("trainctl").path();
  start_own_daemon();
  return true;
}

void Connection::attach(const std::string& address, const Trust& trust) {
  client_.emplace(Endpoint{.address = address, .token = find_token(state_directory_), .trust = trust});
}

void Connection::attach(const LocalDaemon& daemon) {
  attach(daemon.address, {daemon.certificate.empty() ? Trust::kNoTls : Trust::kPinned, daemon.certificate});
}

void Connection::start_own_daemon() {
  try {
    own_daemon_.emplace(state_directory_, mode_for(purpose_), data_roots_);
  } catch (const Error&) {
    if (!find_daemon(state_directory_)) throw;  // Otherwise a traind that was just starting got there first.
  }
  const std::optional<LocalDaemon> daemon = find_daemon(state_directory_);
  if (!daemon) fail(ErrorCode::kUnavailable, "the private daemon ended; see {}/daemon.log", state_directory_.string());
  if (!daemon->other_host.empty()) refuse_other_host(*daemon, state_directory_);
  attach(*daemon);
}

bool Connection::reconnect(Patience patience, const std::stop_token& stop) {
  if (owns_daemon() || (!is_shared_ && patience == Patience::kNone)) return false;
  if (!is_shared_) print_note("lost the daemon; trying again for {} s", kRestartTimeout.count());
  const auto deadline = std::chrono::steady_clock::now() + kRestartTimeout;
  while (std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(kPollInterval);
    if (stop.stop_requested()) throw Stopped();
    if (is_shared_ || !named_address_.empty()) {
      connect();
    } else if (const auto daemon = find_daemon(state_directory_)) {
      if (!daemon->other_host.empty()) refuse_other_host(*daemon, state_directory_);
      // No private daemon is started here: it would lock out the one that is coming back.
      attach(*daemon);
      is_shared_ = daemon->is_private;
    } else {
      continue;
    }
    if (client_->is_reachable()) return true;
    if (owns_daemon()) break;
  }
  return false;
}

}  // namespace traind::trainctl
