#include "server/service/job_rights.h"

#include "base/error.h"
#include "proto/job_state.h"
#include "server/service/references.h"
#include "server/service/tokens.h"
#include "server/store/accounts.h"

namespace traind {

void check_role(const Caller& caller, Role least, std::string_view action) {
  if (caller.role >= least) return;
  fail(ErrorCode::kPermissionDenied, "{} needs {}, and {} is a {}", action,
       least == Role::kAdmin ? "an admin" : "a member or an admin", caller.name, role_name(caller.role));
}

void check_owner(const Caller& caller, const std::string& job_id, const std::string& owner, std::string_view action) {
  if (caller.acts_for(owner)) return;
  fail(ErrorCode::kPermissionDenied, "{} needs the job's owner or an admin, and job {} belongs to {}, not to {}",
       action, job_id, owner, caller.name);
}

v1::Identity JobRights::identity_of(const Caller& caller) const {
  v1::Identity identity;
  identity.set_name(caller.name);
  identity.set_role(role_name(caller.role));
  if (caller.role == Role::kMember) identity.set_max_priority(max_priority_);
  return identity;
}

void JobRights::check_spec(const Caller& caller, const v1::JobSpec& spec) const {
  if (spec.priority() > max_priority_) {
    check_role(caller, Role::kAdmin,
               fmt::format("priority {}, which is above --member-max-priority ({}),", spec.priority(), max_priority_));
  }
  if (!is_preemptible(spec)) check_role(caller, Role::kAdmin, "setting preemptible to false");
  // A whole checkpoint lists the names of the job's samples, and has its optimiser's state.
  const std::string source = referenced_job(spec.resume_from());
  if (const std::optional<std::string> owner = owner_of(store_, source)) {
    check_owner(caller, source, *owner, "resume_from, unlike model.weights,");
  }
}

void JobRights::check_room(const Caller& caller, size_t jobs) const {
  if (caller.is_admin()) return;
  const QueuedJobs queued = count_queued_jobs(store_, caller.name);
  if (const size_t share = max_queued_jobs_ / 4; queued.own + jobs > share) {
    fail(ErrorCode::kResourceExhausted, "{} has {} jobs queued and asks for {} more, and a member's limit is {}",
         caller.name, queued.own, jobs, share);
  }
  if (const size_t most = max_queued_jobs_ - max_queued_jobs_ / 10; queued.all + jobs > most) {
    fail(ErrorCode::kResourceExhausted, "{} jobs are queued, and only an admin may queue more than {}", queued.all,
         most);
  }
}

Turns::Turn JobRights::take_turn(const Caller& caller, const std::function<void()>& check_wanted) {
  if (caller.is_admin()) return nullptr;
  std::unique_lock lock(mutex_);
  Turns& turns = turns_.try_emplace(caller.name, kWorkersOfOne).first->second;
  lock.unlock();
  return turns.take(check_wanted);
}

}  // namespace traind
