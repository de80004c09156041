#pragma once

#include "engine/backends/gpu/backend.h"
#include "engine/runtime/exchange.h"

namespace traind::gpu {

// The pinned memory that a stream exchange holds if its all-reduces pass through the host.
constexpr int64_t kRelayBytes = 8 << 20;

// All-reduces buckets on the exchange stream, with the vendor's library if there is one, else through host memory:
//
//   compute    fill bucket 1   fill bucket 2   | use 1, fill bucket 3   | use 2 ...
//   exchange                 \ sum 1 -----------/ \ sum 2 --------------/
//
// Blocks until all ranks have called it. The driver and the ranks must outlive the result.
std::unique_ptr<Exchange> make_stream_exchange(Driver& driver, Ranks& ranks, const Report& warn);

}  // namespace traind::gpu
