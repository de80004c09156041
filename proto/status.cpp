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

struct Spelling {
  const char* name;
  int http;
};

// By grpc::StatusCode.
constexpr auto kSpellings = std::to_array<Spelling>({
    {"OK", 200},
    {"CANCELLED", 499},
    {"UNKNOWN", 500},
    {"INVALID_ARGUMENT", 400},
    {"DEADLINE_EXCEEDED", 504},
    {"NOT_FOUND", 404},
    {"ALREADY_EXISTS", 409},
    {"PERMISSION_DENIED", 403},
    {"RESOURCE_EXHAUSTED", 429},
    {"FAILED_PRECONDITION", 400},
    {"ABORTED", 409},
    {"OUT_OF_RANGE", 400},
    {"UNIMPLEMENTED", 501},
    {"INTERNAL", 500},
    {"UNAVAILABLE", 503},
    {"DATA_LOSS", 500},
    {"UNAUTHENTICATED", 401},
});

}  // namespace

grpc::StatusCode to_status_code(ErrorCode code) { return std::ranges::find(kPairings, code, &Pairing::error)->status; }

ErrorCode to_error_code(int status_code) {
  const auto* found = std::ranges::find(kPairings, status_code, &Pairing::status);
  return found == kPairings.end() ? ErrorCode::kInternal : found->error;
}

const char* status_name(grpc::StatusCode code) { return kSpellings.at(code).name; }

int http_status(grpc::StatusCode code) { return kSpellings.at(code).http; }

}  // namespace traind
