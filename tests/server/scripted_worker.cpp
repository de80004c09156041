// Stands in for traind-worker. It plays a script of words from the job's spec: data.format while planning, and
// data.train while training, where "|" separates the scripts of the first attempts and the last one repeats.
// A query plays data.validation likewise, and a probe the name of its cache.
// A plan takes `batch` MiB, and a query `micro_batch` MiB.

#include <fcntl.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/grpcpp.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "base/error.h"
#include "proto/scores.h"
#include "tests/server/stand_in_checkpoint.h"
#include "traind/internal/worker.grpc.pb.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using internal::DaemonMessage;
using internal::WorkerMessage;

class Player {
 public:
  Player(int descriptor, const std::string& ticket)
      : stub_(internal::Supervisor::NewStub(grpc::CreateInsecureChannelFromFd("daemon", descriptor))),
        stream_(stub_->Attach(&context_)) {
    message_.mutable_hello()->set_ticket(ticket);
    send();
    if (!stream_->Read(&task_)) std::_Exit(1);
  }

  void plan() {
    const v1::JobSpec& spec = task_.plan().spec();
    play(spec.data().format());
    v1::Plan& plan = *message_.mutable_plan();
    *plan.mutable_spec() = spec;
    plan.add_warnings(task_.plan().base_folder());
    plan.set_total_steps(100);
    plan.set_peak_bytes(int64_t{spec.batch()} << 20);
    plan.add_phases()->set_peak_bytes(1);
    v1::PhasePlan& largest = *plan.add_phases();
    largest.set_peak_bytes(plan.peak_bytes());
    largest.set_batch(spec.batch());
    largest.add_shape(288);
    conclude();
  }

  void train() {
    const internal::TrainTask& task = task_.train();
    std::ifstream(fs::path(task.resume_folder()) / kOptimizerFile) >> step_;
    const int attempt = std::stoi(task.staging_folder().substr(task.staging_folder().rfind('-') + 1));
    play_turn(task.spec().data().train(), attempt);
    message_.mutable_finished();
    conclude();
  }

  // Its samples are the bytes that were free when it was given its device.
  void evaluate() {
    const internal::Query& query = task_.evaluate().query();
    reserve(query);
    play_query(query);
    message_.mutable_evaluation()->set_samples(query.device().capacity_bytes() - query.device().reserved_bytes());
    conclude();
  }

  // Each input is its own mask.
  void predict() {
    reserve(task_.predict().query());
    for (const internal::Input& input : task_.predict().inputs()) {
      fs::copy_file(input.file(), input.mask_file(), fs::copy_options::overwrite_existing);
      v1::Prediction& prediction = *message_.mutable_predictions()->add_predictions();
      prediction.set_path(input.name());
      prediction.set_label(input.file());
      prediction.set_mask(input.mask_file());
      send();
    }
    play_query(task_.predict().query());
    message_.mutable_finished();
    conclude();
  }

  void perform() {
    if (task_.has_probe()) play(task_.probe().cache());
    if (task_.has_plan()) plan();
    if (task_.has_evaluate()) evaluate();
    if (task_.has_predict()) predict();
    train();
  }

 private:
  void send() {
    stream_->Write(message_);
    message_.Clear();
  }

  void reserve(const internal::Query& query) {
    message_.mutable_need()->set_bytes(int64_t{query.spec().micro_batch()} << 20);
    send();
    if (DaemonMessage order; !stream_->Read(&order) || !order.has_grant()) std::_Exit(1);
  }

  [[noreturn]] void conclude() {
    send();
    stream_->WritesDone();
    for (DaemonMessage ignored; stream_->Read(&ignored);) continue;
    std::_Exit(0);
  }

  void play_turn(std::string scripts, int turn) {
    for (int i = 1; i < turn; ++i) scripts.erase(0, scripts.find('|') + 1);
    play(scripts.substr(0, scripts.find('|')));
  }

  // The call's workers count themselves in its workspace.
  void play_query(const internal::Query& query) {
    const fs::path turns = query.checkpoint_folder() + ".turns";
    std::ofstream(turns, std::ios::app) << '.';
    play_turn(query.spec().data().validation(), static_cast<int>(fs::file_size(turns)));
  }

  void warn(const std::string& warning) {
    message_.set_warning(warning);
    send();
  }

  void play(const std::string& script) {
    std::istringstream words(script);
    for (std::string word; words >> word;) {
      const std::string argument = word.substr(word.find('=') + 1);
      if (word.starts_with("steps=")) take_steps(std::stoi(argument));
      if (word.starts_with("validate=")) validate(std::stod(argument));
      if (word.starts_with("say=")) std::cerr << argument << "\xff\n";
      if (word.starts_with("fail=")) give_up(argument);
      if (word.starts_with("take=")) taken_.emplace_back(std::stoul(argument) << 20, 'x');
      if (word.starts_with("warn=")) warn(argument);
      if (word.starts_with("fault=")) give_up(argument, internal::Failure::CAUSE_DEVICE_FAULT);
      if (word.starts_with("restart=")) give_up(argument, internal::Failure::CAUSE_RESTART);
      if (word == "second_rank_warns" && task_.train().membership().rank() == 1) warn("from the second rank");
      if (word == "disk_full") give_up("no space", internal::Failure::CAUSE_DISK_FULL);
      if (word == "damaged") give_up("unreadable", internal::Failure::CAUSE_DAMAGED_CHECKPOINT);
      if (word == "weights") std::cerr << std::ifstream(task_.train().folders().weights() + "/manifest.json").rdbuf();
      if (word == "checkpoint") checkpoint(/*written=*/true);
      if (word == "lost_checkpoint") checkpoint(/*written=*/false);
      if (word == "describe") describe();
      if (word.starts_with("await_file=")) await_file(argument);
      if (word == "await_suspend") await_suspend();
      if (word == "until_suspended") suspend();
      if (word == "hang_up") context_.TryCancel();
      if (word == "hang") ::pause();
      if (word == "crash") std::raise(SIGSEGV);
      if (word == "flush") flush();
    }
  }

  void take_steps(int count) {
    internal::Progress& progress = *message_.mutable_progress();
    for (int i = 0; i < count; ++i) {
      v1::StepRecord& record = *progress.add_steps();
      record.set_step(++step_);
      record.set_loss(1.0 / step_);
      record.set_elapsed_seconds(::getpid());  // Tells the attempts apart.
    }
    progress.mutable_memory()->set_allocated_bytes(1000);
    progress.mutable_memory()->set_max_allocated_bytes(2000);
    progress.mutable_memory()->set_cached_bytes(3000);
    send();
  }

  void validate(double top1) {
    validation_.set_step(step_);
    validation_.clear_scores();
    set_scores(validation_, {{"top1", top1}});
    *message_.mutable_validation() = validation_;
    send();
  }

  void checkpoint(bool written) {
    const fs::path folder = fs::path(task_.train().staging_folder()) / std::to_string(step_);
    if (written) write_stand_in_checkpoint(folder, step_, std::string(3 << 20, 'w') + std::to_string(step_));
    internal::StagedCheckpoint& staged = *message_.mutable_checkpoint();
    staged.set_folder(folder);
    staged.set_step(step_);
    if (validation_.step() == step_) *staged.mutable_validation() = validation_;
    send();
  }

  // Stages a checkpoint, and waits until the daemon has taken it and so has read everything before it.
  void flush() {
    checkpoint(/*written=*/true);
    while (!fs::is_empty(task_.train().staging_folder())) ::usleep(1000);
  }

  void describe() const {
    cpu_set_t cores;
    ::sched_getaffinity(0, sizeof cores, &cores);
    std::cerr << fmt::format("cores {}; token {}; roots {};\n", CPU_COUNT(&cores),
                             std::getenv("TRAIND_TOKEN") ? "seen" : "absent", task_.train().data_roots_size());
  }

  static void await_file(const fs::path& path) {
    while (!fs::exists(path)) ::usleep(1000);
  }

  void await_suspend() {
    if (DaemonMessage order; !stream_->Read(&order) || !order.has_suspend()) std::_Exit(1);
  }

  void suspend() {
    await_suspend();
    take_steps(1);
    checkpoint(/*written=*/true);
    message_.mutable_finished()->set_suspended(true);
    conclude();
  }

  void give_up(const std::string& reason, internal::Failure::Cause cause = {}) {
    message_.mutable_failure()->set_cause(cause);
    message_.mutable_failure()->set_code(grpc::NOT_FOUND);
    message_.mutable_failure()->set_message(reason);
    conclude();
  }

  std::unique_ptr<internal::Supervisor::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<WorkerMessage, DaemonMessage>> stream_;
  DaemonMessage task_;
  WorkerMessage message_;
  v1::Validation validation_;
  int step_ = 0;
  std::vector<std::string> taken_;
};

}  // namespace
}  // namespace traind

int main(int /*argc*/, char** argv) {
  const rlimit no_core_files{};
  ::setrlimit(RLIMIT_CORE, &no_core_files);
  const int channel = std::stoi(argv[2]);
  for (int descriptor = channel + 1; descriptor < 256; ++descriptor) {
    if (::fcntl(descriptor, F_GETFD) >= 0) return 99;  // The daemon leaked it.
  }
  traind::Player(channel, argv[4]).perform();
}
