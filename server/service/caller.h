#pragma once

#include <functional>

namespace traind {

// The other end of a call that may last.
struct Caller {
  // True once nobody waits for the answer.
  std::function<bool()> has_left;
};

// Sends one message of a stream, and may block. It is called with no lock or transaction held.
template <typename Message>
using Sink = std::function<void(const Message&)>;

// Waits for the caller's next message. False at the end of its stream.
template <typename Message>
using Source = std::function<bool(Message&)>;

}  // namespace traind
