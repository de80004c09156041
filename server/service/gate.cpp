#include "server/service/gate.h"

#include <mutex>
#include <optional>
#include <vector>

#include "proto/revocation.h"
#include "proto/status.h"
#include "proto/timestamp.h"
#include "server/log.h"
#include "server/service/job_rights.h"
#include "server/service/rules.h"
#include "server/store/accounts.h"
#include "server/strings.h"

namespace traind {

// One call's way through the gate.
class Gate::Visit {
 public:
  Visit(Gate& gate, const Call& call) : gate_(gate), call_(call) {}

  void run(const Handler& handle) {
    holder_ = gate_.tokens_.holder_of(call_.authorization);
    if (is_revoked()) throw Error(ErrorCode::kUnauthenticated, kRevokedToken);
    const Caller caller{.has_left = [this] { return is_revoked() || call_.has_left(); },
                        .name = holder_.name,
                        .role = holder_.role,
                        .record = std::bind_front(&Visit::record, this)};
    const Rule& rule = rule_for(call_.method);
    check_role(caller, rule.least_role, call_.method);
    if (rule.reach == Rule::kOwnJob) {
      owner_ = owner_of(gate_.store_, call_.id);
      if (!owner_)
        fail(ErrorCode::kNotFound, "there is no job {:?}; trainctl list shows the jobs", call_.id.substr(0, 64));
      check_owner(caller, call_.id, *owner_, call_.method);
    }
    const OpenCalls::Slot slot = caller.is_admin() ? nullptr : gate_.open_calls_.take(caller.name);
    // An admin who revokes their own token still gets the reply.
    if (call_.method == "RevokeToken") holder_.revocation = {};
    const std::stop_callback interruption(holder_.revocation,
                                          [&] { call_.interrupt({grpc::UNAUTHENTICATED, kRevokedToken}); });
    handle(caller);
    if (rule.record == Rule::kRecorded && records_.empty()) record(owner_ ? call_.id : "", "");
  }

  bool is_revoked() const { return holder_.revocation.stop_requested(); }

  void log_events(const grpc::Status& status) {
    gate_.events_.add(records_);
    if (status.error_code() != grpc::UNAUTHENTICATED && status.error_code() != grpc::PERMISSION_DENIED) return;
    EventRecord refusal = event_of(call_.id, status.error_message());
    refusal.event.set_refused(true);
    gate_.events_.add_refusal(std::move(refusal));
  }

 private:
  // An id that names no job is the caller's own text, and is left out.
  EventRecord event_of(const std::string& job_id, const std::string& detail) const {
    EventRecord record;
    *record.event.mutable_time() = timestamp_now();
    record.event.set_actor(holder_.name);
    record.event.set_action(call_.method);
    record.event.set_detail(as_message(detail));
    try {
      if (const auto owner = owner_ && job_id == call_.id ? owner_ : owner_of(gate_.store_, job_id)) {
        record.event.set_job(job_id);
        record.job_owner = *owner;
      }
    } catch (const std::exception& error) {
      log_warning("the event of {} lacks its job: {}", call_.method, error.what());
    }
    return record;
  }

  void record(const std::string& job_id, const std::string& detail) {
    const std::lock_guard lock(mutex_);
    records_.push_back(event_of(job_id, detail));
  }

  Gate& gate_;
  const Call& call_;
  Tokens::Holder holder_;
  // The owner of the call's job, which may be gone by the time of its event.
  std::optional<std::string> owner_;
  std::mutex mutex_;
  std::vector<EventRecord> records_;
};

grpc::Status Gate::pass(const Call& call, const Handler& handle) {
  const auto start = std::chrono::steady_clock::now();
  Visit visit(*this, call);
  grpc::Status status;
  try {
    visit.run(handle);
  } catch (const Error& error) {
    status = {to_status_code(error.code()), as_message(error.what())};
  } catch (const std::exception& error) {
    status = {grpc::INTERNAL, as_message(error.what())};
  }
  grpc::StatusCode counted = status.error_code();
  if (!status.ok() && visit.is_revoked()) {
    status = {grpc::UNAUTHENTICATED, kRevokedToken};
    counted = grpc::UNAUTHENTICATED;
  } else if (!status.ok() && call.has_left()) {
    counted = grpc::CANCELLED;
  }
  if (counted == grpc::INTERNAL) log_warning("{} failed: {}", call.method, status.error_message());
  visit.log_events(status);
  metrics_.observe_call(call.method, status_name(counted), std::chrono::steady_clock::now() - start);
  return status;
}

}  // namespace traind
