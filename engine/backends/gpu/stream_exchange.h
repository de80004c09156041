#pragma once

#include "engine/backends/gpu/backend.h"
#include "engine/runtime/exchange.h"

namespace traind::gpu {

// The pinned memory that it holds if the sums pass through the host.
constexpr int64_t kRelayBytes = 8 << 20;

// Sums buckets on the exchange stream, with the vendor's library if it has one and otherwise through host memory:
//
//   compute    fill bucket 1   fill bucket 2   | use 1, fill bucket 3   | use 2 ...
//   exchange                 \ sum 1 -----------/ \ sum 2 --------------/
//
// Making one waits for all ranks. The driver and the ranks must outlive it.
std::unique_ptr<Exchange> make_stream_exchange(Driver& driver, Ranks& ranks, const Report& warn);

}  // namespace traind::gpu
