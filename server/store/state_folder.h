#pragma once

#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/address.h"
#include "base/data_cache.h"
#include "base/error.h"
#include "base/file.h"

namespace traind {

// A folder of the state directory cannot be opened. It may be unmounted or moved, and come back with all its files.
struct OutOfReach : Error {
  explicit OutOfReach(const std::string& cause)
      : Error(ErrorCode::kFailedPrecondition, "a folder of the job is out of reach (" + cause + ")") {}
};

// The layout of a state directory, and the lock that makes it one daemon's for as long as this object lives.
class StateFolder {
 public:
  // Creates the folder if need be. If another daemon holds it, throws an Error that names that daemon.
  explicit StateFolder(const std::filesystem::path& root, std::optional<int64_t> cache_limit_bytes = {});
  ~StateFolder();

  const std::filesystem::path& root() const { return root_; }
  std::filesystem::path database() const { return root_ / "traind.db"; }
  std::filesystem::path daemon_log() const { return root_ / "daemon.log"; }
  std::filesystem::path staging() const { return root_ / "staging"; }
  std::filesystem::path staging(const std::string& id, int attempt) const {
    return staging() / (id + "-" + std::to_string(attempt));
  }
  std::filesystem::path device_lock(const std::string& device) const { return staging() / (device + ".lock"); }
  std::filesystem::path cache() const { return root_ / "cache"; }
  DataCache data_cache() const { return {cache(), cache_limit_bytes_}; }
  // Brings the cache of data and that of GPUs within their limits.
  void trim_cache() const;
  std::filesystem::path uploads() const { return root_ / "uploads"; }
  std::filesystem::path jobs() const { return root_ / "jobs"; }
  std::filesystem::path job_log(const std::string& id) const { return jobs() / id / "log"; }
  std::filesystem::path checkpoints(const std::string& id) const { return jobs() / id / "checkpoints"; }
  // The job's own copy of its model.onnx.
  std::filesystem::path model(const std::string& id) const { return jobs() / id / "model"; }
  // Has a folder for each unfinished job that starts from other jobs' checkpoints, with hard links to their files.
  std::filesystem::path sources() const { return root_ / "sources"; }

  // Makes a job's folders, durably.
  void create_job(const std::string& id) const;

  // The free bytes of its file system.
  int64_t available_bytes() const;
  // The reserve is a file that is given up piece by piece when the disk is full, so that a daemon can still start, and
  // pause and delete jobs. This refills it with what room there is, as the destructor does for the next daemon.
  void keep_reserve() const;
  // Frees a piece of the reserve. Returns false if none was left.
  bool release_reserve() const;

  // What the token file holds. A new token is written if it holds none.
  std::string token() const;
  // What only the admin's jobs may read: this folder, the processes' environments, and the added files.
  const std::vector<std::filesystem::path>& secrets() const { return secrets_; }
  // Call it before any thread starts.
  void add_secret(const std::filesystem::path& file) { secrets_.push_back(std::filesystem::weakly_canonical(file)); }

  // Tells clients, and any second daemon, where this one listens. `certificate` is its own in PEM, if it uses TLS.
  void announce(const Address& grpc, const Address& http, bool is_private, const std::string& certificate = "");

 private:
  std::filesystem::path announcement() const { return root_ / "daemon.json"; }
  // Repeats `write` with more of the reserve for as long as the disk is too full for it.
  void write_urgently(const std::function<void()>& write) const;

  std::filesystem::path root_;
  std::vector<std::filesystem::path> secrets_{root_, "/proc"};
  int64_t cache_limit_bytes_;
  File lock_;
  mutable std::mutex reserve_mutex_;
};

// A new folder for one call's files, which goes with this object.
class Workspace {
 public:
  explicit Workspace(const StateFolder& folder);
  Workspace(const Workspace&) = delete;
  ~Workspace();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// Whether a write to the state directory threw this for lack of room.
bool is_disk_full(const std::exception& error);

// The folder's entries, sorted. Empty if the folder does not exist.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);

// Removes a folder that is no longer needed. A failure is only logged, and the next start tries again.
void discard_folder(const std::filesystem::path& folder);

}  // namespace traind
