#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "server/account.h"

namespace traind {

// The other end of a call, as the Gate has identified it.
struct Caller {
  // True once nobody waits for the answer, or the token has been revoked.
  std::function<bool()> has_left;
  // The token's name, which owns what the call creates.
  std::string name;
  Role role = Role::kViewer;
  // Adds what the call has done to the log of events. `job_id` may be empty. It never throws.
  std::function<void(const std::string& job_id, const std::string& detail)> record = [](const auto&, const auto&) {};

  bool is_admin() const { return role == Role::kAdmin; }
  bool acts_for(std::string_view owner) const { return is_admin() || name == owner; }
};

// Sends one message of a stream, and may block. It is called with no lock or transaction held.
template <typename Message>
using Sink = std::function<void(const Message&)>;

// Waits for the caller's next message. False at the end of its stream.
template <typename Message>
using Source = std::function<bool(Message&)>;

}  // namespace traind
