#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "base/environment.h"
#include "base/error.h"
#include "base/scratch_folder.h"
#include "client/client.h"
#include "client/private_daemon.h"
#include "client/state_directory.h"

namespace traind::trainctl {

// The command-line options that say where the daemon is. Each is empty if it was not given.
struct Location {
  std::string address;
  std::filesystem::path state_directory;
  bool uses_tls = false;
  std::string issuers_file;
};

// What a command needs a daemon for. This decides what happens when no long-running daemon is found.
enum class Purpose {
  kQuery,    // Shares another trainctl's private daemon, or starts one that trains nothing.
  kCompute,  // Like kQuery, but a daemon that it starts also looks for GPUs.
  kWait,     // Shares another trainctl's private daemon, or starts one that runs the queue.
  kPlan,     // Needs its own data roots: beside another trainctl's daemon, uses a scratch state directory.
  kRun,      // Needs its own data roots and the real state directory: waits its turn.
  kSubmit,   // Fails, as nothing would be left to run the job.
  kResume,   // Shares another trainctl's private daemon, which may be waiting for the job. Fails without one.
};

// One command's connection to a daemon. Owns the private daemon, if it had to start one.
class Connection {
 public:
  Connection(const Location& location, Purpose purpose, std::vector<std::filesystem::path> data_roots = {});

  const Client& client() const { return *client_; }
  bool owns_daemon() const { return own_daemon_.has_value(); }

  // Runs `use(client)`. Reconnects and runs it again if another trainctl's private daemon ended meanwhile.
  template <typename Use>
  auto call(const Use& use) {
    return retry(use, Patience::kNone, {});
  }

  // Calls `visit` with each page of the reply, so that only one is held at a time.
  template <typename Request, typename Visit>
  void for_each_page(Request request, const Visit& visit) {
    do {
      const auto page = call([&](const Client& client) { return client.page(request); });
      visit(page);
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
  }

  // Like call(), but also retries across a daemon's restart.
  template <typename Use>
  auto follow(const Use& use, const std::stop_token& stop = {}) {
    return retry(use, Patience::kForRestart, stop);
  }

 private:
  enum class Patience { kNone, kForRestart };

  template <typename Use>
  auto retry(const Use& use, Patience patience, const std::stop_token& stop) {
    while (true) {
      try {
        return use(client());
      } catch (const Error& error) {
        if (error.code() != ErrorCode::kUnavailable || !reconnect(patience, stop)) throw;
      }
    }
  }

  void connect();
  bool connect_to_default_port();
  bool connect_or_start();
  void attach(const std::string& address, const Trust& trust);
  void attach(const LocalDaemon& daemon);
  void start_own_daemon();
  bool reconnect(Patience patience, const std::stop_token& stop);

  std::string named_address_;
  Trust named_trust_;
  std::filesystem::path state_directory_;
  bool is_default_state_directory_;
  Purpose purpose_;
  std::vector<std::filesystem::path> data_roots_;
  std::optional<ScratchFolder> scratch_;
  bool is_shared_ = false;
  std::optional<PrivateDaemon> own_daemon_;
  std::optional<Client> client_;
};

}  // namespace traind::trainctl
