#pragma once

#include "engine/memory/lifetimes.h"

namespace traind {

// Every buffer starts at a multiple of this, which suits vector loads on any device.
constexpr int64_t kAlignment = 256;

struct Request {
  int64_t bytes;
  Lifetime lifetime;
};

// By buffer.
std::vector<Request> requests_of(const Program& program);

struct Placement {
  std::vector<int64_t> offsets;  // By request.
  int64_t bytes = 0;
};

// Assigns offsets so that requests whose lifetimes overlap share no byte. Offsets are sums of the requests' sizes. The
// search is deterministic, and stops near the peak of live_bytes_over_time() or after a fixed amount of work.
Placement place(const std::vector<Request>& requests);

// By launch: the bytes of all requests that are alive. Its maximum is a lower bound for any placement.
std::vector<int64_t> live_bytes_over_time(const std::vector<Request>& requests);

}  // namespace traind
