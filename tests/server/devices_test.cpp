#include "server/scheduler/devices.h"

#include "server/launcher/process.h"
#include "tests/server/support.h"

namespace traind {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(Devices, CapacityLeavesRoomUnderACgroupsLimit) {
  const ScratchFolder root;
  write_file(root.path / "proc/self/cgroup", "4:memory:/\n");
  const auto capacity_under = [&](int64_t limit) {
    write_file(root.path / "sys/fs/cgroup/memory/memory.limit_in_bytes", std::to_string(limit));
    return host_memory_bytes(root.path);
  };
  EXPECT_EQ(capacity_under(64 << 20), 48 << 20);
  EXPECT_EQ(capacity_under(1024 << 20), 896 << 20);
  EXPECT_EQ(capacity_under(9223372036854771712), host_memory_bytes(ScratchFolder().path));
}

TEST(Devices, SplitTheCores) {
  if (allowed_cores().size() < 2) GTEST_SKIP() << "needs two cores";
  std::vector<int> cores;
  for (const v1::Device& device : find_devices({{"cpu:1", "cpu:0"}, 1000}, {}).devices) {
    EXPECT_EQ(device.capacity_bytes(), 1000);
    EXPECT_THAT(device.cores(), testing::Not(IsEmpty()));
    cores.insert(cores.end(), device.cores().begin(), device.cores().end());
  }
  std::vector<int> expected = allowed_cores();
  expected.resize(std::max(usable_cores(), 2));
  EXPECT_EQ(cores, expected);
}

internal::Probe two_gpus(const internal::ProbeTask& /*task*/) {
  return parse<internal::Probe>(R"(devices { name: 'cuda:0' gpu { memory_bytes: 80 } }
      devices { name: 'cuda:1' gpu { memory_bytes: 16 } } absences { key: 'hip' value: 'no driver' })");
}

TEST(Devices, TheDefaultIsEveryGpu) {
  const FoundDevices found = find_devices({.memory_cap = 50}, two_gpus);
  ASSERT_EQ(found.devices.size(), 2);
  EXPECT_EQ(found.devices[0].capacity_bytes(), 50);
  EXPECT_EQ(found.devices[1].capacity_bytes(), 16);
  EXPECT_THAT(found.notes, ElementsAre("no hip device: no driver", HasSubstr("every GPU")));
}

TEST(Devices, RefuseWhatIsNotThere) {
  const auto refusal = [](const std::vector<std::string>& names) {
    return error_of([&] { find_devices({names, 1}, two_gpus); });
  };
  EXPECT_THAT(refusal({"hip:0"}), HasSubstr("hip:0: no driver"));
  EXPECT_THAT(refusal({"cuda:2"}), HasSubstr("this machine has cuda:0, cuda:1"));
  EXPECT_THAT(refusal({"cuda:0", "cuda"}), HasSubstr("twice"));
  EXPECT_THAT(refusal({"cuda:0", "cpu"}), HasSubstr("not both"));
  EXPECT_THAT(refusal({"../cuda:0"}), HasSubstr("not a device's name"));
  EXPECT_THAT(refusal({"cpu:0", "cpu:0"}), HasSubstr("give cpu, or cpu:0,cpu:1"));
}

TEST(Devices, TheProbeAndThePlansGetTheFlags) {
  internal::ProbeTask asked;
  const auto probe = [&](const internal::ProbeTask& task) { return two_gpus(asked = task); };
  DeviceRequest request{.names = {"cuda"}, .disabled = {"graphs", "cudnn", "graphs"}, .cache = "/state/cache"};
  EXPECT_FALSE(find_devices(request, probe).devices[0].gpu().has_reserve_bytes());
  EXPECT_THAT(asked.devices(), ElementsAre("cuda:0"));
  EXPECT_THAT(asked.disabled(), ElementsAre("cudnn", "graphs"));
  EXPECT_EQ(asked.cache(), "/state/cache");
  request.reserve_bytes = 79;
  EXPECT_EQ(find_devices(request, probe).devices[0].gpu().reserve_bytes(), 79);
  request.reserve_bytes = 80;
  EXPECT_THAT(error_of([&] { find_devices(request, probe); }), HasSubstr("so no job could run"));
  request.names = {"cpu"};
  EXPECT_THAT(error_of([&] { find_devices(request, probe); }), HasSubstr("are for GPUs"));
}

TEST(Devices, TheCpuWarnsIfItStandsInForAGpu) {
  const ScratchFolder files;
  const auto no_gpus = [](const internal::ProbeTask&) {
    return parse<internal::Probe>("absences { key: 'cuda' value: 'old driver' } absences { key: 'hip' value: 'none' }");
  };
  EXPECT_THAT(find_devices({.device_files = files.path}, no_gpus).devices[0].warnings(), IsEmpty());
  write_file(files.path / "nvidiactl", "");
  EXPECT_THAT(find_devices({.device_files = files.path}, no_gpus).devices[0].warnings(),
              ElementsAre(HasSubstr("nvidiactl shows that this machine has a GPU: old driver")));
}

TEST(Devices, AProbeThatCrashesOrHangsGivesAReason) {
  const auto reason = [](const std::string& script, std::chrono::milliseconds timeout, bool is_stopping = false) {
    const auto task = parse<internal::ProbeTask>("platforms: 'cuda' cache: '" + script + "'");
    return probe_in_worker(SCRIPTED_WORKER, task, timeout, [=] { return is_stopping; }).absences().at("cuda");
  };
  EXPECT_THAT(reason("crash", std::chrono::minutes(1)), HasSubstr("looked for GPUs was killed by SIGSEGV"));
  EXPECT_THAT(reason("hang", std::chrono::milliseconds(100)), HasSubstr("did not answer in 0.1 s"));
  EXPECT_THAT(reason("hang", std::chrono::minutes(1), true), HasSubstr("told to stop"));
}

}  // namespace
}  // namespace traind
