// Preloaded into a program, this puts it on a machine that mounts everything over NFS. $STAND_IN_HOST names that
// machine. With $STAND_IN_LOCAL_LOCKS, it sees no other machine's locks, as under the mount option `nolock`.

#include <linux/magic.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

extern "C" {

int gethostname(char* name, size_t length) noexcept {
  std::snprintf(name, length, "%s", std::getenv("STAND_IN_HOST"));
  return 0;
}

int statfs(const char* path, struct statfs* found) noexcept {
  const auto result = static_cast<int>(::syscall(SYS_statfs, path, found));
  found->f_type = NFS_SUPER_MAGIC;
  return result;
}

int flock(int descriptor, int operation) noexcept {
  return std::getenv("STAND_IN_LOCAL_LOCKS") ? 0 : static_cast<int>(::syscall(SYS_flock, descriptor, operation));
}
}
