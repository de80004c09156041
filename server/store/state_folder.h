#pragma once

#include <filesystem>
#include <string>

#include "base/address.h"
#include "base/file.h"

namespace traind {

// The layout of a state directory, and the lock that makes it one daemon's for as long as this object lives.
class StateFolder {
 public:
  // Creates the folder if need be. If another daemon holds it, throws an Error that names that daemon.
  explicit StateFolder(const std::filesystem::path& root);
  ~StateFolder();

  const std::filesystem::path& root() const { return root_; }
  std::filesystem::path database() const { return root_ / "traind.db"; }
  std::filesystem::path daemon_log() const { return root_ / "daemon.log"; }
  std::filesystem::path staging() const { return root_ / "staging"; }
  std::filesystem::path job_log(const std::string& id) const { return root_ / "jobs" / id / "log"; }
  std::filesystem::path checkpoints(const std::string& id) const { return root_ / "jobs" / id / "checkpoints"; }

  // Makes a job's folders, durably.
  void create_job(const std::string& id) const;

  // What the token file holds. A new token is written if it holds none.
  std::string token() const;

  // Tells clients, and any second daemon, where this one listens.
  void announce(const Address& grpc, const Address& http, bool is_private);

 private:
  std::filesystem::path announcement() const { return root_ / "daemon.json"; }

  std::filesystem::path root_;
  File lock_;
};

// For what is only left over: a failure is logged, and the next start tries again.
void discard_folder(const std::filesystem::path& folder);

}  // namespace traind
