#include "server/launcher/rank_group.h"

#include <fmt/core.h>

#include <map>

#include "base/text.h"
#include "proto/cache_reads.h"
#include "server/launcher/watchdog.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using internal::DaemonMessage;
using internal::WorkerMessage;

constexpr size_t kOutputTailBytes = 1024;
// The most time that one wait counts against a worker, which is not to blame if the daemon itself was stopped.
constexpr auto kListenInterval = 500ms;
// After the first rank fails, the others have this long to report their own failures, which may be the cause.
constexpr auto kFailureReportGrace = 2s;

// How a rank ended. The rank with the greatest value decides the outcome of the whole launch.
enum class Blame { kNone, kLostAnother, kDied, kFailed, kLeaderFailed, kLeaderFinished };

Blame blame_for(const Router::Event& end) {
  if (!end.message) return Blame::kDied;
  if (end.message->failure().cause() == internal::Failure::CAUSE_LOST_RANK) return Blame::kLostAnother;
  if (end.message->has_finished()) return end.rank == 0 ? Blame::kLeaderFinished : Blame::kNone;
  return end.rank == 0 ? Blame::kLeaderFailed : Blame::kFailed;
}

class RankGroup final : public Worker {
 public:
  RankGroup(std::shared_ptr<Router> router, std::unique_ptr<Processes> processes,
            std::chrono::milliseconds hang_timeout)
      : router_(std::move(router)), processes_(std::move(processes)), running_(router_->ranks()) {
    for (int rank = 0; rank < router_->ranks(); ++rank) watchdogs_.emplace(rank, hang_timeout);
  }
  ~RankGroup() override { kill(); }

  std::optional<WorkerMessage> receive(std::chrono::milliseconds timeout) override {
    if (std::optional<WorkerMessage> news = news_of_delay()) return news;
    const Clock::time_point start = Clock::now();
    std::optional<Router::Event> event = router_->receive(std::min(timeout, kListenInterval));
    if (!delay_) watch(std::min<Clock::duration>(Clock::now() - start, kListenInterval));
    if (deadline_ && Clock::now() > *deadline_) dismiss();
    if (!event) return std::nullopt;
    if (event->message && !is_outcome(*event->message)) return pass_on(event->rank, std::move(*event->message));
    note_end(std::move(*event));
    return hung_up() ? verdict_.message : std::nullopt;
  }

  bool hung_up() const override { return running_ == 0; }

  void grant() override {
    DaemonMessage order;
    order.mutable_grant();
    router_->send(order);
  }

  void suspend() override { ask_to_suspend(/*urgent=*/false); }
  void suspend_urgently() override { ask_to_suspend(/*urgent=*/true); }

  void kill() override {
    processes_->kill();
    router_->close();
  }

  int64_t resident_bytes() const override { return processes_->resident_bytes(); }
  void set_stopped(bool stopped) override { processes_->set_stopped(stopped); }

  std::string wait() override {
    const auto [end, output_tail] = processes_->wait(verdict_.rank);
    const std::string tail = trimmed(output_tail);
    return fmt::format("{}{}{}{}", router_->ranks() > 1 ? fmt::format("of rank {} ", verdict_.rank) : "",
                       hang_.value_or(end), tail.empty() ? "" : "; its last words: ", tail);
  }

 private:
  void ask_to_suspend(bool urgent) {
    if (processes_->delay()) return kill();
    processes_->expect_exit();
    DaemonMessage order;
    order.mutable_suspend()->set_urgent(urgent);
    router_->send(order);
  }

  std::optional<WorkerMessage> news_of_delay() {
    if (const std::optional<std::string> delay = processes_->delay(); delay == std::exchange(delay_, delay)) {
      return std::nullopt;
    }
    WorkerMessage message;
    message.mutable_delay()->set_reason(delay_.value_or(""));
    return message;
  }

  void watch(Clock::duration waited) {
    for (auto& [rank, watchdog] : watchdogs_) {
      if (is_dismissed_) return;
      hang_ = watchdog.pass(waited);
      if (!hang_) continue;
      verdict_ = {rank};
      blame_ = Blame::kDied;
      processes_->kill();
      dismiss();
    }
  }

  std::optional<WorkerMessage> pass_on(int rank, WorkerMessage message) {
    // Ranks wait for each other, so while one makes progress, none counts as stalled.
    if (watchdogs_.at(rank).hear(message)) {
      for (auto& [other, watchdog] : watchdogs_) watchdog.excuse();
    }
    if (message.has_heartbeat()) add_cache_counts(counts_of(message.heartbeat().cache_reads()));
    if (message.has_note()) {
      DaemonMessage order;
      *order.mutable_note() = std::move(*message.mutable_note());
      router_->send(order);
      return std::nullopt;
    }
    const bool is_for_any_rank = message.has_progress() || message.has_hello() || message.has_warning();
    if (message.has_heartbeat() || (rank > 0 && !is_for_any_rank)) return std::nullopt;
    message.set_rank(rank);
    return message;
  }

  void note_end(Router::Event end) {
    watchdogs_.erase(end.rank);
    const Blame blame = is_dismissed_ && !end.message ? Blame::kNone : blame_for(end);
    if (blame == Blame::kFailed && end.message->has_failure()) {
      end.message->mutable_failure()->mutable_message()->insert(0, fmt::format("rank {}: ", end.rank));
    }
    if (blame == Blame::kLeaderFinished && !end.message->finished().suspended()) processes_->expect_exit();
    if (blame > blame_) {
      blame_ = blame;
      verdict_ = std::move(end);
    }
    if (blame != Blame::kNone && !deadline_) deadline_ = Clock::now() + kFailureReportGrace;
    if (--running_ == 0 || blame == Blame::kLeaderFinished) dismiss();
  }

  // A worker exits when its stream ends.
  void dismiss() {
    is_dismissed_ = true;
    router_->close();
  }

  const std::shared_ptr<Router> router_;
  const std::unique_ptr<Processes> processes_;
  int running_;
  std::map<int, Watchdog> watchdogs_;  // By rank, for the ranks that are still running.
  std::optional<std::string> delay_;
  std::optional<std::string> hang_;
  std::optional<Clock::time_point> deadline_;
  bool is_dismissed_ = false;
  Blame blame_ = Blame::kNone;
  Router::Event verdict_;
};

}  // namespace

std::unique_ptr<Worker> make_rank_group(std::shared_ptr<Router> router, std::unique_ptr<Processes> processes,
                                        std::chrono::milliseconds hang_timeout) {
  return std::make_unique<RankGroup>(std::move(router), std::move(processes), hang_timeout);
}

void keep_output_tail(std::string& tail, std::string_view printed) {
  tail += printed;
  if (tail.size() <= kOutputTailBytes) return;
  const size_t cut = tail.size() - kOutputTailBytes;
  const size_t line_end = tail.find('\n', cut);
  tail.erase(0, line_end < tail.size() - 1 ? line_end + 1 : cut);
}

}  // namespace traind
