#include "base/cgroup.h"

#include <gtest/gtest.h>

#include <fstream>
#include <map>

#include "base/scratch_folder.h"

namespace traind {
namespace {

struct Machine : ScratchFolder {
  // `files` lie under /sys/fs/cgroup.
  Machine(const std::string& groups, const std::map<std::string, std::string>& files) : ScratchFolder("cgroup") {
    write("proc/self/cgroup", groups);
    for (const auto& [name, text] : files) write("sys/fs/cgroup/" + name, text);
  }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((path() / name).parent_path());
    std::ofstream(path() / name) << text << '\n';
  }
};

TEST(Cgroup, TheTightestLimitOfAnyAncestorCountsInVersion2) {
  const Machine machine("0::/pods/pod/own", {{"pods/cpu.max", "6400000 100000"},
                                             {"pods/pod/cpu.max", "125000 50000"},
                                             {"pods/pod/own/cpu.max", "max 100000"},
                                             {"pods/other/cpu.max", "1000 100000"},
                                             {"pods/memory.max", "8192"},
                                             {"pods/pod/memory.high", "4096"},
                                             {"pods/pod/own/memory.max", "max"}});
  EXPECT_EQ(cgroup_cores(machine.path()), 3);
  EXPECT_EQ(cgroup_memory_bytes(machine.path()), 4096);
}

TEST(Cgroup, AContainerOfVersion1SeesOnlyItsOwnGroupAndThoseInside) {
  const Machine machine("6:cpuset:/\n5:cpu,cpuacct:/docker/1/inner\n4:memory:/docker/1\n0::/",
                        {{"cpu,cpuacct/cpu.cfs_quota_us", "400000"},
                         {"cpu,cpuacct/cpu.cfs_period_us", "100000"},
                         {"cpu,cpuacct/inner/cpu.cfs_quota_us", "200000"},
                         {"cpu,cpuacct/inner/cpu.cfs_period_us", "100000"},
                         {"memory/memory.limit_in_bytes", "8192"}});
  EXPECT_EQ(cgroup_cores(machine.path()), 2);
  EXPECT_EQ(cgroup_memory_bytes(machine.path()), 8192);
}

TEST(Cgroup, APartOfACoreIsOne) {
  const Machine machine("3:cpuacct,cpu:/", {{"cpu/cpu.cfs_quota_us", "10000"}, {"cpu/cpu.cfs_period_us", "100000"}});
  EXPECT_EQ(cgroup_cores(machine.path()), 1);
}

TEST(Cgroup, ThereMayBeNoLimit) {
  const Machine machine("1:cpu:/\n0::/", {{"cpu/cpu.cfs_quota_us", "-1"},
                                          {"cpu/cpu.cfs_period_us", "100000"},
                                          {"cpu.max", "max 100000"},
                                          {"memory.max", "max"}});
  EXPECT_EQ(cgroup_cores(machine.path()), std::nullopt);
  EXPECT_EQ(cgroup_memory_bytes(machine.path()), std::nullopt);
  EXPECT_EQ(cgroup_cores(machine.path() / "absent"), std::nullopt);
}

}  // namespace
}  // namespace traind
