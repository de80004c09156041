#pragma once

#include <grpc/grpc.h>

#include <array>
#include <utility>

namespace traind {

// Channel arguments that limit what a stream receives ahead of its reader. By default gRPC widens that window for as
// long as the link keeps up, and holds whatever has arrived.
inline constexpr std::array kFixedWindow{std::pair{GRPC_ARG_HTTP2_BDP_PROBE, 0},
                                         std::pair{GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20}};

}  // namespace traind
