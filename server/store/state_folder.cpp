#include "server/store/state_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/cache_usage.h"
#include "base/error.h"
#include "base/host.h"
#include "base/text.h"
#include "server/log.h"
#include "server/store/gpu_cache.h"
#include "server/strings.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr int64_t kReserveBytes = 4 << 20;
constexpr int64_t kReservePieceBytes = 64 << 10;

fs::path create_root(const fs::path& root) {
  std::error_code error;
  if (fs::create_directories(root, error)) fs::permissions(root, fs::perms::owner_all);
  if (error) refuse("cannot create the state directory {}: {}", root.string(), error.message());
  return fs::canonical(root);
}

void write_text(File& file, std::string_view text) { file.write(std::as_bytes(std::span(text))); }

// Readers see the old contents or the new, and only the owner reads them.
void replace_file(const fs::path& path, std::string_view text) {
  File draft = File::open(path.string() + ".new", O_WRONLY | O_CREAT | O_TRUNC, 0600);
  write_text(draft, text);
  draft.sync();
  fs::rename(draft.path(), path);
}

// Waits a little: a client holds the lock briefly to see whether a daemon lives, and its private daemon for one query.
void take_lock(const File& lock) {
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) throw std::system_error(errno, std::generic_category(), lock.path().string());
    if (std::chrono::steady_clock::now() > deadline) {
      const fs::path root = lock.path().parent_path();
      const std::optional<std::string> host = other_host_of(root);
      fail(ErrorCode::kFailedPrecondition, "another daemon ({}){} is using {}; stop it, or give another --state-dir",
           lock.read_all(), host ? " on " + *host : "", root.string());
    }
    std::this_thread::sleep_for(20ms);
  }
}

// A shared file system may be mounted so that its locks hold only within each machine. Creating a file is atomic there.
void claim_for_this_host(const fs::path& root) {
  const fs::path path = root / kHostFile;
  if (!is_on_shared_file_system(root)) fs::remove(path);  // The lock has shown that its daemon is gone.
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
  if (descriptor < 0) {
    if (errno != EEXIST) throw std::system_error(errno, std::generic_category(), path.string());
    const std::optional<std::string> host = other_host_of(root);
    if (!host) return;
    fail(ErrorCode::kFailedPrecondition,
         "a daemon on {} is using {}, or was killed there; stop it, or give another --state-dir. If none runs there, "
         "remove {}",
         *host, root.string(), path.string());
  }
  try {
    File file(descriptor, path);
    write_text(file, host_name() + "\n");
    file.sync();
  } catch (const Error&) {
    fs::remove(path);
    throw;
  }
}

}  // namespace

StateFolder::StateFolder(const fs::path& root, std::optional<int64_t> cache_limit_bytes)
    : root_(create_root(root)),
      cache_limit_bytes_(cache_limit_bytes ? *cache_limit_bytes : default_cache_limit(cache())),
      lock_(File::open(root_ / "lock", O_RDWR | O_CREAT, 0600)) {
  take_lock(lock_);
  write_urgently([&] { claim_for_this_host(root_); });
  fs::remove(announcement());
  fs::resize_file(lock_.path(), 0);
  write_urgently([&] { write_text(lock_, fmt::format("pid {}", ::getpid())); });
  keep_reserve();
}

void StateFolder::trim_cache() const {
  data_cache().trim();
  trim_gpu_cache(cache());
}

StateFolder::~StateFolder() {
  std::error_code ignored;  // Clients trust the announcement only while the lock is held.
  fs::remove(announcement(), ignored);
  keep_reserve();  // The database's journal has just gone, and the next daemon needs that room again.
  fs::remove(root_ / kHostFile, ignored);
}

void StateFolder::create_job(const std::string& id) const {
  if (!fs::create_directories(checkpoints(id))) return;
  for (const fs::path& parent : {jobs() / id, jobs(), root_}) sync_folder(parent);
}

int64_t StateFolder::available_bytes() const { return static_cast<int64_t>(fs::space(root_).available); }

void StateFolder::keep_reserve() const {
  const std::lock_guard lock(reserve_mutex_);
  try {
    const File reserve = File::open(root_ / "reserve", O_WRONLY | O_CREAT);
    const int64_t wanted = std::min<int64_t>(kReserveBytes, static_cast<int64_t>(fs::space(root_).capacity / 8));
    const int64_t more = std::min(wanted - reserve.size(), available_bytes());
    if (more > 0) ::posix_fallocate(reserve.descriptor(), reserve.size(), more);
  } catch (const std::exception& error) {
    write_log(LogLevel::kDebug, fmt::format("the reserve was not refilled: {}", error.what()));
  }
}

bool StateFolder::release_reserve() const {
  const std::lock_guard lock(reserve_mutex_);
  const fs::path reserve = root_ / "reserve";
  std::error_code absent;
  const auto bytes = static_cast<int64_t>(fs::file_size(reserve, absent));
  if (absent || bytes <= kReservePieceBytes) return fs::remove(reserve, absent);
  fs::resize_file(reserve, bytes - kReservePieceBytes);
  return true;
}

void StateFolder::write_urgently(const std::function<void()>& write) const {
  while (true) {
    try {
      return write();
    } catch (const std::exception& error) {
      if (!is_disk_full(error) || !release_reserve()) throw;
    }
  }
}

std::string StateFolder::token() const {
  const fs::path path = root_ / "token";
  std::string token;
  if (fs::exists(path)) {
    fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
    token = trimmed(File::open(path, O_RDONLY).read_all());
  }
  if (token.empty()) {
    token = random_name(48);
    write_urgently([&] { replace_file(path, token + "\n"); });
  }
  return token;
}

void StateFolder::announce(const Address& grpc, const Address& http, bool is_private, const std::string& certificate) {
  write_text(lock_, fmt::format(", at {}{}", grpc.text(), is_private ? ", started by trainctl" : ""));
  const std::string text = fmt::format(
      "{{\"host\": {:?}, \"pid\": {}, \"grpc\": {:?}, \"http\": {:?}, \"private\": {}, \"certificate\": {:?}}}\n",
      host_name(), ::getpid(), grpc.text(), http.text(), is_private, certificate);
  write_urgently([&] { replace_file(announcement(), text); });
}

Workspace::Workspace(const StateFolder& folder) : path_(folder.staging() / ("call." + random_name(12))) {
  fs::create_directories(path_);
}

Workspace::~Workspace() { discard_folder(path_); }

bool is_disk_full(const std::exception& error) {
  if (const auto* own = dynamic_cast<const Error*>(&error)) return own->code() == ErrorCode::kResourceExhausted;
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  return system && (system->code().value() == ENOSPC || system->code().value() == EDQUOT);
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code absent;
  std::vector<fs::path> entries(fs::directory_iterator(folder, absent), fs::directory_iterator());
  std::ranges::sort(entries);
  return entries;
}

void discard_folder(const fs::path& folder) {
  std::error_code error;
  fs::remove_all(folder, error);
  if (error) log_warning("cannot remove {}: {}", folder.string(), error.message());
}

}  // namespace traind
