#pragma once

#include <string_view>

#include "server/account.h"

namespace traind {

// Who may call one RPC. What depends on a request's other fields is in job_rights.h.
struct Rule {
  // With kOwnJob, the request's `id` names a job, which must be the caller's unless that is an admin.
  enum Reach { kAny, kOwnJob };
  // With kRecorded, a call that succeeds is an event even if its handler has recorded none.
  enum Record { kUnrecorded, kRecorded };

  std::string_view rpc;
  Role least_role;
  Reach reach = kAny;
  Record record = kUnrecorded;
};

// Throws kInternal for an RPC that has no rule, so that nobody can call it.
const Rule& rule_for(std::string_view rpc);

}  // namespace traind
