// Measures a real traind that stores 10,000 jobs, one of them with a million steps: how fast it answers 64 polling
// clients, and how its memory grows over 1,000 short jobs. Its workers are the tests' scripted ones, which train
// nothing.
//
//   daemon_bench [SECONDS_OF_POLLING [SHORT_JOBS]]

#include <absl/synchronization/mutex.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <grpcpp/create_channel.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <random>
#include <thread>

#include "base/error.h"
#include "base/scratch_folder.h"
#include "client/client.h"
#include "client/state_directory.h"
#include "proto/job_file.h"
#include "server/launcher/process.h"
#include "server/store/store.h"
#include "traind/v1/job_service.grpc.pb.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kJobs = 10'000;
constexpr int kSteps = 1'000'000;
constexpr int kClients = 64;
constexpr auto kPollInterval = 200ms;

constexpr std::string_view kSpec = R"({"name": "pets", "labels": {"team": "vision"}, "seed": 1, "precision": "fp32",
  "model": {"name": "resnet50", "num_classes": 37, "in_channels": 3, "weights": "hf://timm/resnet50.a1_in1k"},
  "data": {"format": "image_folder", "train": "/data/pets/train", "validation": "/data/pets/val", "crop_pct": 0.875,
           "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "interpolation": "bicubic", "shuffle": true,
           "augment": {"enabled": true, "crop_scale": [0.08, 1], "flip": 0.5}},
  "phases": [{"epochs": 8, "size": 128, "batch": 64}, {"epochs": 2, "size": 224, "batch": 32}],
  "optimizer": {"name": "adamw", "lr": 0.001, "betas": [0.9, 0.999], "weight_decay": 0.05},
  "schedule": {"name": "cosine", "warmup_epochs": 0.5, "min_lr": 0}, "loss": {"name": "cross_entropy"},
  "validation": {"every_epochs": 1, "metric": "top1"}, "checkpoint": {"every_seconds": 600, "keep_last": 2}})";

std::string id_of(int number) { return fmt::format("job{}", number); }

// The newest tenth wait for a GPU that the daemon lacks.
void populate(const fs::path& state) {
  fs::create_directories(state);
  Store store(state / "traind.db");
  v1::Job job;
  *job.mutable_spec() = parse_job_file(kSpec);
  job.set_gpu_model("an absent one");
  for (int number = 0; number < kJobs; ++number) {
    job.set_id(id_of(number));
    job.set_state(number < kJobs * 9 / 10 ? v1::JOB_STATE_SUCCEEDED : v1::JOB_STATE_QUEUED);
    store.insert({.job = job});
  }
  job = store.find(id_of(0))->job;
  for (int step = 0; step < kSteps; store.save(job)) {
    v1::History batch;
    while (batch.steps_size() < 50'000) {
      v1::StepRecord& record = *batch.add_steps();
      record.set_step(++step);
      record.set_loss(1.0 / step);
    }
    store.buffer_steps(job.id(), batch.steps());
  }
}

struct Latencies {
  std::vector<double> status;
  std::vector<double> list;
  std::vector<double> history;
};

// One client on a connection of its own, which asks for a job and for the first page of the list at each poll.
// Client 0 draws the long job's curve as well.
Latencies poll(const Endpoint& endpoint, int number, Clock::time_point start, Clock::time_point end) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  using Stub = v1::JobService::Stub;
  Stub stub(grpc::CreateCustomChannel(endpoint.address, grpc::InsecureChannelCredentials(), arguments));
  const auto milliseconds = [&]<typename Request, typename Reply>(
                                grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Reply*),
                                const Request& request) {
    grpc::ClientContext context;
    context.AddMetadata("authorization", "Bearer " + endpoint.token);
    Reply reply;
    const Clock::time_point asked = Clock::now();
    if (const grpc::Status status = (stub.*method)(&context, request, &reply); !status.ok())
      refuse("{}", status.error_message());
    return std::chrono::duration<double, std::milli>(Clock::now() - asked).count();
  };
  milliseconds(&Stub::ListDevices, v1::ListDevicesRequest());  // Connects.

  std::mt19937 random(number);
  v1::GetHistoryRequest curve;
  curve.set_id(id_of(0));
  curve.set_max_points(1000);
  Latencies found;
  for (auto next = start + kPollInterval * number / kClients; next < end; next += kPollInterval) {
    std::this_thread::sleep_until(next);
    v1::GetJobRequest job;
    job.set_id(id_of(static_cast<int>(random() % kJobs)));
    found.status.push_back(milliseconds(&Stub::GetJob, job));
    found.list.push_back(milliseconds(&Stub::ListJobs, v1::ListJobsRequest()));
    if (number == 0) found.history.push_back(milliseconds(&Stub::GetHistory, curve));
  }
  return found;
}

void measure_polling(const Endpoint& endpoint, std::chrono::seconds duration) {
  fmt::print("{} clients poll every {} ms\n", kClients, kPollInterval.count());
  std::fflush(stdout);
  const Clock::time_point start = Clock::now() + 1s;
  std::vector<std::future<Latencies>> clients;
  clients.reserve(kClients);
  for (int number = 0; number < kClients; ++number) {
    clients.push_back(std::async(std::launch::async, poll, endpoint, number, start, start + duration));
  }
  std::vector<Latencies> found(kClients);
  std::ranges::transform(clients, found.begin(), [](auto& client) { return client.get(); });
  for (const auto& [name, member] : {std::pair("status", &Latencies::status), std::pair("list", &Latencies::list),
                                     std::pair("history", &Latencies::history)}) {
    std::vector<double> all;
    for (const Latencies& one : found) all.insert(all.end(), (one.*member).begin(), (one.*member).end());
    std::ranges::sort(all);
    fmt::print("{:8} {:6} calls: median {:.1f} ms, 99th percentile {:.1f} ms, most {:.1f} ms\n", name, all.size(),
               all[all.size() / 2], all[all.size() * 99 / 100], all.back());
  }
}

void print_usage(const fs::path& state, std::string_view when) {
  std::string word;
  int pid = 0;
  std::ifstream(state / "lock") >> word >> pid;
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  std::map<std::string, double> kibibytes;
  while (status >> word) {
    if (word.starts_with("Vm")) status >> kibibytes[word];
  }
  clockid_t clock{};
  timespec used{};
  ::clock_getcpuclockid(pid, &clock);
  ::clock_gettime(clock, &used);
  fmt::print("{}: {:.2f} s of processor time, {:.1f} MiB resident, {:.1f} MiB at most\n", when,
             used.tv_sec + used.tv_nsec / 1e9, kibibytes["VmRSS:"] / 1024, kibibytes["VmHWM:"] / 1024);
}

void run_short_jobs(const Client& client, const fs::path& state, int count) {
  v1::SubmitJobRequest request;
  request.mutable_spec()->mutable_data()->set_train("steps=100 validate=0.5");
  for (int done = 1; done <= count; ++done) {
    const v1::Job job = client.watch(client.submit(request).id(), [](const v1::Job&) {});
    if (job.state() != v1::JOB_STATE_SUCCEEDED) refuse("a short job failed: {}", job.reason());
    if (done % 250 == 0) print_usage(state, fmt::format("after {} short jobs", done));
  }
}

void run(std::chrono::seconds polling, int short_jobs) {
  const ScratchFolder scratch("daemon-bench");
  const fs::path state = scratch.path() / "state";
  populate(state);
  fs::copy_file(DAEMON, scratch.path() / "traind");
  fs::create_symlink(SCRIPTED_WORKER, scratch.path() / "traind-worker");
  const Process daemon({scratch.path() / "traind", "--state-dir", state, "--devices", "cpu", "--grpc", "127.0.0.1:0",
                        "--http", "127.0.0.1:0"},
                       allowed_cores(), File::open(scratch.path() / "log", O_WRONLY | O_CREAT),
                       File::open("/dev/null", O_RDONLY));
  std::optional<LocalDaemon> found;
  for (const auto deadline = Clock::now() + 30s; !(found = find_daemon(state)); std::this_thread::sleep_for(50ms)) {
    if (Clock::now() > deadline)
      refuse("the daemon did not start: {}", File::open(scratch.path() / "log", O_RDONLY).read_all());
  }
  const Endpoint endpoint{found->address, find_token(state)};
  print_usage(state, "at the start");
  measure_polling(endpoint, polling);
  print_usage(state, "after the polling");
  run_short_jobs(Client(endpoint), state, short_jobs);
}

}  // namespace
}  // namespace traind

int main(int argc, char** argv) {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);  // Or 64 clients in one process share a lock.
  ::unsetenv("TRAIND_TOKEN");                                           // The daemon does not inherit it.
  try {
    traind::run(std::chrono::seconds(argc > 1 ? std::max(std::stoi(argv[1]), 1) : 10),
                argc > 2 ? std::stoi(argv[2]) : 1000);
  } catch (const std::exception& error) {
    fmt::print(stderr, "daemon_bench: {}\n", error.what());
    return 1;
  }
}
