#include "proto/status.h"

#include <algorithm>
#include <array>

namespace traind {
namespace {

struct Pairing {
  ErrorCode error;
  grpc::StatusCode status;
};

constexpr auto kPairings = std::to_array<Pairing>({
    {ErrorCode::kInvalidArgument, grpc::INVALID_ARGUMENT},
    {ErrorCode::kNotFound, grpc::NOT_FOUND},
    {ErrorCode::kPermissionDenied, grpc::PERMISSION_DENIED},
    {ErrorCode::kUnauthenticated, grpc::UNAUTHENTICATED},
    {ErrorCode::kFailedPrecondition, grpc::FAILED_PRECONDITION},
    {ErrorCode::kResourceExhausted, grpc::RESOURCE_EXHAUSTED},
    {ErrorCode::kUnimplemented, grpc::UNIMPLEMENTED},
    {ErrorCode::kUnavailable, grpc::UNAVAILABLE},
    {ErrorCode::kDataLoss, grpc::DATA_LOSS},
    {ErrorCode::kInternal, grpc::INTERNAL},
});

}  // namespace

grpc::StatusCode to_status_code(ErrorCode code) { return std::ranges::find(kPairings, code, &Pairing::error)->status; }

ErrorCode to_error_code(int status_code) {
  const auto* found = std::ranges::find(kPairings, status_code, &Pairing::status);
  return found == kPairings.end() ? ErrorCode::kInternal : found->error;
}

}  // namespace traind
