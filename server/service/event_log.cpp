#include "server/service/event_log.h"

#include <algorithm>

#include "server/log.h"

namespace traind {

void EventLog::add(std::span<const EventRecord> records) {
  if (records.empty()) return;
  for (const auto& [event, job_owner] : records) {
    log_info("{}{} {} {}{}{}", event.job().empty() ? "" : fmt::format("job {}: ", event.job()), event.action(),
             event.refused() ? "refused to" : "by", event.actor().empty() ? "an unknown caller" : event.actor(),
             event.detail().empty() ? "" : ": ", event.detail());
  }
  try {
    store_events(store_, records);
  } catch (const std::exception& error) {
    log_warning("the event of {} is only in this log: {}", records.front().event.action(), error.what());
  }
}

void EventLog::add_refusal(EventRecord record) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto now = std::chrono::steady_clock::now(); now >= minute_end_) {
      refusals_.clear();
      minute_end_ = now + std::chrono::minutes(1);
    }
    int& count = refusals_[record.event.actor()];
    if (count == kRefusalsPerMinute) return;
    if (++count == kRefusalsPerMinute) {
      record.event.mutable_detail()->append(" (further refusals in this minute are not recorded)");
    }
  }
  add({&record, 1});
}

}  // namespace traind
