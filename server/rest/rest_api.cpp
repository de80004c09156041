#include "server/rest/rest_api.h"

#include <fmt/format.h>

#include <vector>

#include "server/http/url.h"
#include "server/rest/rest_call.h"

namespace traind {
namespace {

// If the path fits the pattern: what stands in it for "{id}", which may be nothing.
std::optional<std::string_view> match(std::string_view pattern, std::string_view path) {
  constexpr std::string_view kId = "{id}";
  const size_t start = pattern.find(kId);
  if (start == std::string_view::npos) return path == pattern ? std::optional<std::string_view>("") : std::nullopt;
  if (!path.starts_with(pattern.substr(0, start))) return std::nullopt;
  const std::string_view id = path.substr(start, path.find_first_of("/:", start) - start);
  if (id.empty() || path.substr(start + id.size()) != pattern.substr(start + kId.size())) return std::nullopt;
  return id;
}

void refuse_route(HttpExchange& exchange, const Gate& gate, const Caller& caller,
                  const std::vector<std::string_view>& allowed) {
  const std::string methods = fmt::format("{}", fmt::join(allowed, ", "));
  const grpc::Status status = gate.pass("Unknown", exchange.header("Authorization"), caller, [&] {
    if (allowed.empty()) fail(ErrorCode::kNotFound, "there is no such route; /openapi.json lists them");
    fail(ErrorCode::kUnimplemented, "wrong method");
  });
  exchange.respond(status.error_code() == grpc::UNIMPLEMENTED ? wrong_method_response(methods)
                                                              : error_response(status));
}

}  // namespace

bool is_rest(const HttpExchange& exchange) { return exchange.target().starts_with("/v1/"); }

void RestApi::serve(HttpExchange& exchange) {
  const Caller caller{.has_left = [&] { return exchange.has_client_left(); }, .name = kAdminName, .role = Role::kAdmin};
  std::vector<std::string_view> allowed;
  for (const Route& route : routes()) {
    const std::optional<std::string_view> id = match(route.path, path_of(exchange.target()));
    if (!id) continue;
    allowed.push_back(route.method);
    if (route.method != exchange.method()) continue;

    const bool is_stream = route.reply != Route::Reply::kJson;
    RestCall call(exchange, route, *id, caller);
    const grpc::Status status = gate_.pass(std::string(route.rpc), exchange.header("Authorization"), caller, [&] {
      const Quota::Slot slot = is_stream ? streams_.take() : nullptr;
      route.handle(service_, call);
      if (!is_stream) return;
      call.send("");  // Even an empty stream needs its headers sent.
      exchange.end_stream();
    });
    if (status.ok()) return;
    if (!exchange.has_responded()) return exchange.respond(error_response(status));
    // Only JSON can carry an error in the midst of a stream. The others are cut short.
    if (route.reply == Route::Reply::kJsonLines) {
      exchange.write(error_response(status).body);
      exchange.end_stream();
    }
    return;
  }
  refuse_route(exchange, gate_, caller, allowed);
}

}  // namespace traind
