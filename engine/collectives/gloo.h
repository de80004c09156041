#pragma once

#include <functional>
#include <memory>

#include "base/error.h"
#include "engine/collectives/ranks.h"

namespace traind {

// Another rank went away, so this one is not to blame.
struct LostRank : Error {
  explicit LostRank(const std::string& message) : Error(ErrorCode::kUnavailable, message) {}
};

// How ranks find each other before they are connected: through notes that all of them can read.
struct Rendezvous {
  int rank;
  int count;
  // The IP address on which this rank listens for the others.
  std::string address;
  std::function<void(const std::string& key, const std::string& value)> post;
  // Waits until some rank has posted the key.
  std::function<std::string(const std::string& key)> await;
};

// Connects every rank to every other over TCP, and returns once all have come. No call has a deadline, as a rank may
// wait hours for its device: whoever started the ranks must end them if one hangs.
std::unique_ptr<Ranks> connect_over_gloo(const Rendezvous& rendezvous);

// The most host memory that the connections and their buffers take.
constexpr int64_t gloo_bytes(int ranks) { return (int64_t{8} << 20) + int64_t{ranks} * ranks * 256; }

}  // namespace traind
