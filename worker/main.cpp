// traind-worker finds the GPUs, or plans, trains, evaluates, predicts with or profiles one job,
// for the daemon that started it.

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel_posix.h>
#include <malloc.h>
#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <ctime>
#include <latch>
#include <mutex>
#include <thread>

#include "base/utf8.h"
#include "proto/status.h"
#include "traind/internal/worker.grpc.pb.h"
#include "worker/errands/errands.h"
#include "worker/selftest/command.h"
#include "worker/trainer.h"

namespace traind {
namespace {

using internal::DaemonMessage;
using internal::WorkerMessage;

// The stream to the daemon. The process ends when the stream does, at whatever point its other threads are.
class Link final : public Reporter {
 public:
  Link(int descriptor, const std::string& ticket)
      : stub_(internal::Supervisor::NewStub(grpc::CreateInsecureChannelFromFd("daemon", descriptor))),
        stream_(stub_->Attach(&context_)) {
    WorkerMessage hello;
    hello.mutable_hello()->set_ticket(ticket);
    if (!stream_->Write(hello) || !stream_->Read(&task_)) leave();
    listener_ = std::thread([this] {
      for (DaemonMessage message; stream_->Read(&message);) {
        if (message.has_suspend()) suspend_ = true;
        if (message.has_grant()) granted_.count_down();
      }
      leave();
    });
    std::thread([this] { beat(); }).detach();
  }

  const DaemonMessage& task() const { return task_; }
  bool suspend_requested() override { return suspend_; }

  void send(const WorkerMessage& message) override {
    const std::scoped_lock lock(writing_);
    if (!stream_->Write(message)) leave();
  }

  void reserve(const internal::Need& need) override {
    WorkerMessage message;
    *message.mutable_need() = need;
    send(message);
    granted_.wait();
  }

  // Waits for the daemon to end the stream, as closing the socket could lose what it has not read.
  [[noreturn]] void conclude(const WorkerMessage& outcome) {
    const std::scoped_lock lock(writing_);  // Nothing may follow the outcome.
    concluded_ = true;
    if (!stream_->Write(outcome)) leave();
    stream_->WritesDone();
    listener_.join();
    leave();
  }

 private:
  [[noreturn]] void beat() {
    for (WorkerMessage message;; std::this_thread::sleep_for(std::chrono::seconds(1))) {
      message.mutable_heartbeat()->set_batches(batches());
      message.mutable_heartbeat()->set_cpu_seconds(static_cast<double>(std::clock()) / CLOCKS_PER_SEC);
      send(message);
    }
  }

  [[noreturn]] void leave() const { std::_Exit(concluded_ ? EXIT_SUCCESS : EXIT_FAILURE); }

  std::unique_ptr<internal::Supervisor::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<WorkerMessage, DaemonMessage>> stream_;
  std::mutex writing_;
  DaemonMessage task_;
  std::latch granted_{1};
  std::atomic<bool> suspend_ = false;
  std::atomic<bool> concluded_ = false;
  std::thread listener_;
};

// Left alone, glibc gives each thread a heap and learns to keep ever larger blocks, which no plan could bound.
void bound_the_heap() {
  ::mallopt(M_ARENA_MAX, 1);
  ::mallopt(M_MMAP_THRESHOLD, 256 << 10);
}

int usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

WorkerMessage failure(ErrorCode code, const std::string& message) {
  WorkerMessage outcome;
  outcome.mutable_failure()->set_code(to_status_code(code));
  outcome.mutable_failure()->set_message(valid_utf8(message));
  return outcome;
}

WorkerMessage perform(Link& link) {
  try {
    const DaemonMessage& task = link.task();
    WorkerMessage outcome;
    if (task.has_probe()) {
      *outcome.mutable_probe() = probe_gpus(task.probe());
    } else if (task.has_plan()) {
      *outcome.mutable_plan() = plan_job(task.plan(), usable_cores());
    } else if (task.has_evaluate()) {
      *outcome.mutable_evaluation() = evaluate(task.evaluate(), usable_cores(), link);
    } else if (task.has_predict()) {
      predict(task.predict(), usable_cores(), link);
      outcome.mutable_finished();
    } else if (task.has_profile()) {
      *outcome.mutable_profile() = profile(task.profile(), usable_cores(), link);
    } else {
      *outcome.mutable_finished() = train_job(task.train(), usable_cores(), link);
    }
    return outcome;
  } catch (const PlanChanged& change) {
    WorkerMessage outcome;
    *outcome.mutable_plan() = change.plan;
    return outcome;
  } catch (const RemediableError& error) {
    WorkerMessage outcome = failure(error.code(), error.what());
    outcome.mutable_failure()->set_cause(error.cause);
    return outcome;
  } catch (const Error& error) {
    return failure(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return failure(ErrorCode::kResourceExhausted, "the system refused the worker more memory");
  } catch (const std::exception& error) {
    return failure(ErrorCode::kInternal, error.what());
  }
}

}  // namespace
}  // namespace traind

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 4 || arguments[0] != "--channel-fd" || arguments[2] != "--ticket") {
    return traind::selftest::run_command(argc, argv);
  }
  traind::bound_the_heap();
  traind::Link link(std::stoi(arguments[1]), arguments[3]);
  link.conclude(traind::perform(link));
}
