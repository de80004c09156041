// Preloaded into the daemon and so into its workers, this fails one of the writes, syncs and renames that they make.
// tests/e2e/test_faults.py controls it through the file $FAULT_PLAN, which all of them map.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

struct Plan {
  // Which call fails, from 1. Counting starts at the first call on a path that has `trigger` in it, and covers
  // checkpoints and the database.
  int victim;
  // Its errno, or 0 to kill its process instead.
  int error;
  // Of a run of writes to one file, only so many count.
  int writes_per_file;
  std::atomic<int> seen;
  std::array<char, 64> trigger;
};

Plan& plan() {
  static void* mapped = [] {
    const int descriptor = ::open(std::getenv("FAULT_PLAN"), O_RDWR);
    void* memory = ::mmap(nullptr, sizeof(Plan), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    ::close(descriptor);
    return memory;
  }();
  return *static_cast<Plan*>(mapped);
}

std::string path_of(int descriptor) {
  std::string path(1024, '\0');
  const ssize_t length = ::readlink(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), path.data(), path.size());
  path.resize(length > 0 ? length : 0);
  return path;
}

bool fails(const std::string& path, bool is_write) {
  const auto has = [&](const char* part) { return path.find(part) != std::string::npos; };
  if (plan().victim == 0 || !(has("/staging/") || has("/checkpoints") || has("/traind.db"))) return false;
  if (plan().seen == 0 && !has(plan().trigger.data())) return false;
  thread_local size_t last_file = 0;
  thread_local int run = 0;
  const size_t file = is_write ? std::hash<std::string>()(path) : 0;
  run = is_write && file == last_file ? run + 1 : 1;
  last_file = file;
  if (run > plan().writes_per_file || ++plan().seen != plan().victim) return false;
  if (plan().error == 0) ::kill(::getpid(), SIGKILL);
  errno = plan().error;
  return true;
}

template <typename Function>
Function* real(Function* /*own*/, const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" {

ssize_t write(int descriptor, const void* bytes, size_t count) {
  return fails(path_of(descriptor), true) ? -1 : real(write, "write")(descriptor, bytes, count);
}

ssize_t pwrite64(int descriptor, const void* bytes, size_t count, off64_t offset) {
  return fails(path_of(descriptor), true) ? -1 : real(pwrite64, "pwrite64")(descriptor, bytes, count, offset);
}

int fsync(int descriptor) { return fails(path_of(descriptor), false) ? -1 : real(fsync, "fsync")(descriptor); }

int fdatasync(int descriptor) {
  return fails(path_of(descriptor), false) ? -1 : real(fdatasync, "fdatasync")(descriptor);
}

int rename(const char* from, const char* to) noexcept {
  return fails(from, false) ? -1 : real(rename, "rename")(from, to);
}
}
