// traind-worker finds the GPUs, or plans, trains, evaluates, predicts with or profiles one job,
// for the daemon that started it.

#include <fcntl.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/create_channel_posix.h>
#include <malloc.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <latch>
#include <mutex>
#include <thread>

#include "base/environment.h"
#include "base/file.h"
#include "base/text.h"
#include "base/utf8.h"
#include "engine/backends/gpu/backend.h"
#include "engine/collectives/gloo.h"
#include "engine/data/buckets/bucket_source.h"
#include "engine/data/buckets/outage.h"
#include "proto/cache_reads.h"
#include "proto/status.h"
#include "traind/internal/worker.grpc.pb.h"
#include "worker/device/probe.h"
#include "worker/device/threads.h"
#include "worker/inference/queries.h"
#include "worker/link/log.h"
#include "worker/link/slurm_rank.h"
#include "worker/plan/draft.h"
#include "worker/selftest/command.h"
#include "worker/train/profile.h"
#include "worker/train/trainer.h"

namespace traind {
namespace {

using internal::DaemonMessage;
using internal::WorkerMessage;

// The stream to the daemon. The process ends when the stream does, at whatever point its other threads are.
class Link final : public Reporter {
 public:
  // Throws if the daemon gives it no task.
  Link(const std::shared_ptr<grpc::Channel>& channel, const std::string& ticket, const std::string& node = "")
      : stub_(internal::Supervisor::NewStub(channel)), stream_(stub_->Attach(&context_)) {
    WorkerMessage hello;
    hello.mutable_hello()->set_ticket(ticket);
    hello.mutable_hello()->set_node(node);
    if (!stream_->Write(hello) || !stream_->Read(&task_)) {
      fail(ErrorCode::kUnavailable, "{}", stream_->Finish().error_message());
    }
    listener_ = std::thread([this] {
      for (DaemonMessage message; stream_->Read(&message);) {
        if (message.has_suspend()) suspend();
        if (message.suspend().urgent()) hurry();
        if (message.has_grant()) granted_.count_down();
        if (message.has_note()) keep(message.note());
      }
      leave();
    });
    std::thread([this] { beat(); }).detach();
  }

  const DaemonMessage& task() const { return task_; }
  void suspend() {
    suspend_ = true;
    // Before its first batch, a job has nothing to finish or to save.
    hurry_store_requests(batches() == 0 ? Haste::kNoRequests : Haste::kBriefRetries);
  }
  bool suspend_requested() override { return suspend_; }

  void set_free_to_leave(bool is_free) override {
    is_free_ = is_free && task_.train().membership().rank() == 0;  // The others' streams end with rank 0's.
    leave_if_free();
  }

  // Acts on an urgent Suspend. Any thread may call it.
  void hurry() {
    suspend();
    is_urgent_ = true;
    leave_if_free();
  }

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

  // Waits for the task's other ranks, if it has any. The connections stay open until the process ends, so that no rank
  // takes another's leaving for its loss.
  ProcessGroup meet() {
    if (!task_.train().has_membership()) return {};
    const internal::Membership& own = task_.train().membership();
    ranks_ = connect_over_gloo({own.rank(), own.ranks(), own.address(), std::bind_front(&Link::post, this),
                                std::bind_front(&Link::await, this)});
    return ProcessGroup(*ranks_);
  }

  // Waits for the daemon to end the stream, as closing the socket could lose what it has not read.
  [[noreturn]] void conclude(const WorkerMessage& outcome) {
    const std::scoped_lock lock(writing_);  // Nothing may follow the outcome.
    concluded_ = true;
    send_heartbeat();
    if (!stream_->Write(outcome)) leave();
    stream_->WritesDone();
    listener_.join();
    leave();
  }

 private:
  // The listener may be the caller, and conclude() waits for it.
  void leave_if_free() {
    if (!is_urgent_ || !is_free_ || is_leaving_.exchange(true)) return;
    std::thread([this] {
      WorkerMessage outcome;
      outcome.mutable_finished()->set_suspended(true);
      conclude(outcome);
    }).detach();
  }

  void post(const std::string& key, const std::string& value) {
    WorkerMessage message;
    message.mutable_note()->set_key(key);
    message.mutable_note()->set_value(value);
    send(message);
  }

  void keep(const internal::Note& note) {
    const std::scoped_lock lock(noting_);
    notes_[note.key()] = note.value();
    noted_.notify_all();
  }

  std::string await(const std::string& key) {
    std::unique_lock lock(noting_);
    noted_.wait(lock, [&] { return notes_.contains(key); });
    return notes_[key];
  }

  // Needs the lock, so that what it takes of the cache's counts is sent before the outcome.
  void send_heartbeat() {
    WorkerMessage message;
    message.mutable_heartbeat()->set_batches(batches());
    message.mutable_heartbeat()->set_cpu_seconds(static_cast<double>(std::clock()) / CLOCKS_PER_SEC);
    *message.mutable_heartbeat()->mutable_cache_reads() = to_message(take_cache_counts());
    message.mutable_heartbeat()->set_awaits_store(take_store_activity());
    const std::string trouble = store_trouble();
    if (!std::exchange(has_store_trouble_, !trouble.empty()) && !trouble.empty()) log("{}", trouble);
    if (!stream_->Write(message)) leave();
  }

  [[noreturn]] void beat() {
    for (;; std::this_thread::sleep_for(std::chrono::seconds(1))) {
      const std::scoped_lock lock(writing_);
      send_heartbeat();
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
  std::atomic<bool> is_urgent_ = false;
  std::atomic<bool> is_free_ = false;
  std::atomic<bool> is_leaving_ = false;
  std::atomic<bool> concluded_ = false;
  bool has_store_trouble_ = false;
  std::mutex noting_;
  std::condition_variable noted_;
  std::map<std::string, std::string> notes_;
  std::unique_ptr<Ranks> ranks_;
  std::thread listener_;
};

// Left alone, glibc gives each thread a heap and learns to keep ever larger blocks, which no plan could bound.
void bound_the_heap() {
  ::mallopt(M_ARENA_MAX, 1);
  ::mallopt(M_MMAP_THRESHOLD, 256 << 10);
}

WorkerMessage failure(ErrorCode code, const std::string& message) {
  WorkerMessage outcome;
  outcome.mutable_failure()->set_code(to_status_code(code));
  outcome.mutable_failure()->set_message(valid_utf8(message));
  return outcome;
}

WorkerMessage failure(const Error& error, internal::Failure::Cause cause) {
  WorkerMessage outcome = failure(error.code(), error.what());
  outcome.mutable_failure()->set_cause(cause);
  return outcome;
}

WorkerMessage failure(const StoreOutage& outage) {
  WorkerMessage outcome = failure(Error(outage.code, outage.message), internal::Failure::CAUSE_STORE_AWAY);
  outcome.mutable_failure()->set_path(valid_utf8(outage.path));
  return outcome;
}

WorkerMessage perform(Link& link, int cores) {
  try {
    const DaemonMessage& task = link.task();
    WorkerMessage outcome;
    if (task.has_probe()) {
      *outcome.mutable_probe() = probe_gpus(task.probe());
    } else if (task.has_reach()) {
      reach_store(task.reach().path());
      outcome.mutable_finished();
    } else if (task.has_plan()) {
      *outcome.mutable_plan() = (task.plan().draft() ? plan_draft : plan_job)(task.plan(), cores);
    } else if (task.has_evaluate()) {
      *outcome.mutable_evaluation() = evaluate(task.evaluate(), cores, link);
    } else if (task.has_predict()) {
      predict(task.predict(), cores, link);
      outcome.mutable_finished();
    } else if (task.has_export_graph()) {
      export_graph(task.export_graph(), link);
      outcome.mutable_finished();
    } else if (task.has_profile()) {
      *outcome.mutable_profile() = profile(task.profile(), cores, link);
    } else {
      link.set_free_to_leave(true);
      *outcome.mutable_finished() = train_job(task.train(), cores, link, link.meet());
    }
    if (!task.has_train()) throw_if_store_away();
    return outcome;
  } catch (const PlanChanged& change) {
    WorkerMessage outcome;
    *outcome.mutable_plan() = change.plan;
    return outcome;
  } catch (const RemediableError& error) {
    return failure(error, error.cause);
  } catch (const LostRank& error) {
    return failure(error, internal::Failure::CAUSE_LOST_RANK);
  } catch (const gpu::RestartNeeded& error) {
    return failure(error, internal::Failure::CAUSE_RESTART);
  } catch (const gpu::DeviceError& error) {
    return failure(error, internal::Failure::CAUSE_DEVICE_FAULT);
  } catch (const Error& error) {
    const std::optional<StoreOutage> outage = store_outage();
    return outage ? failure(*outage) : failure(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return failure(ErrorCode::kResourceExhausted, "the system refused the worker more memory");
  } catch (const std::exception& error) {
    return failure(ErrorCode::kInternal, error.what());
  }
}

[[noreturn]] void work_as_child(const std::string& descriptor, const std::string& ticket) {
  Link link(grpc::CreateInsecureChannelFromFd("daemon", std::stoi(descriptor)), ticket);
  link.conclude(perform(link, limit_threads()));
}

[[noreturn]] void work_under_slurm(const std::string& daemon, const std::string& ticket_file) {
  slurm::prepare_rank(ticket_file);
  const std::string ticket = File::open(ticket_file, O_RDONLY).read_all() + "." + environment_variable("SLURM_PROCID");
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  Link link = about(fmt::format("cannot attach to the daemon at {} (see its --slurm-listen)", daemon), [&] {
    return Link(grpc::CreateCustomChannel(daemon, grpc::InsecureChannelCredentials(), arguments), ticket,
                environment_variable("SLURMD_NODENAME"));
  });
  std::thread([&link] { slurm::await_end([&] { link.suspend(); }); }).detach();
  if (const std::optional<std::string> shortfall = slurm::memory_shortfall(link.task().train())) {
    WorkerMessage message;
    message.set_warning(*shortfall);
    link.send(message);
  }
  link.conclude(perform(link, limit_threads()));
}

}  // namespace
}  // namespace traind

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const auto has_flags = [&](std::string_view first, std::string_view second) {
    return arguments.size() == 4 && arguments[0] == first && arguments[2] == second;
  };
  const bool is_child = has_flags("--channel-fd", "--ticket");
  if (!is_child && !has_flags("--daemon", "--ticket-file")) {
    traind::limit_threads();
    return traind::selftest::run_command(argc, argv);
  }
  traind::bound_the_heap();
  std::signal(SIGXFSZ, SIG_IGN);  // A write past `ulimit -f` then fails like any other.
  try {
    (is_child ? traind::work_as_child : traind::work_under_slurm)(arguments[1], arguments[3]);
  } catch (const std::exception& error) {
    traind::log("traind-worker: {}", error.what());
  }
  return EXIT_FAILURE;
}
