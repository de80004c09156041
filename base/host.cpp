#include "base/host.h"

#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>

namespace traind {
namespace {

constexpr auto kSharedFileSystems = std::to_array<uint32_t>({
    NFS_SUPER_MAGIC,
    SMB_SUPER_MAGIC,
    SMB2_SUPER_MAGIC,
    CIFS_SUPER_MAGIC,
    CEPH_SUPER_MAGIC,
    AFS_SUPER_MAGIC,
    AFS_FS_MAGIC,
    CODA_SUPER_MAGIC,
    OCFS2_SUPER_MAGIC,
    V9FS_MAGIC,
    FUSE_SUPER_MAGIC,
    0x0BD00BD0,  // Lustre
    0x47504653,  // GPFS
    0x19830326,  // BeeGFS
    0x01161970,  // GFS2
    0xAAD7AAEA,  // PanFS
    0x18031977,  // WekaFS
    0x786F4256,  // VirtualBox's shared folders
});

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool is_on_shared_file_system(const std::filesystem::path& path) {
  struct statfs found{};
  return ::statfs(path.c_str(), &found) == 0 &&
         std::ranges::count(kSharedFileSystems, static_cast<uint32_t>(found.f_type)) > 0;
}

std::optional<std::string> other_host_of(const std::filesystem::path& state_directory) {
  std::ifstream file(state_directory / kHostFile);
  std::string host;
  std::getline(file, host);
  if (!file.is_open() || host == host_name()) return std::nullopt;
  return host.empty() ? "another machine" : host;  // That has yet to write its name.
}

}  // namespace traind
