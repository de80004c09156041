#include "server/rest/site.h"

#include "proto/schema.h"
#include "server/http/url.h"
#include "server/log.h"
#include "server/rest/openapi.h"
#include "server/web/page.h"

namespace traind {
namespace {

std::optional<HttpResponse> find(const Site& site, std::string_view path) {
  if (path == "/readyz" && !site.is_ready()) return error_response({grpc::UNAVAILABLE, "the daemon is shutting down"});
  if (path == "/readyz" || path == "/healthz") return HttpResponse{"text/plain", "ok\n"};
  if (path == "/metrics") return HttpResponse{"text/plain; version=0.0.4; charset=utf-8", site.metrics()};
  if (path == "/openapi.json") return HttpResponse{kJsonType, openapi_document()};
  if (path == "/job.schema.json") return HttpResponse{kJsonType, job_file_schema()};
  const std::optional<PageFile> file = find_page_file(path);
  if (!file) return std::nullopt;
  return HttpResponse{
      .content_type = std::string(file->content_type),
      .body = std::string(file->body),
      .headers = {{"Content-Security-Policy", std::string(kPagePolicy)}, {"Referrer-Policy", "no-referrer"}}};
}

HttpResponse answer(const Site& site, const HttpExchange& exchange) {
  try {
    const std::optional<HttpResponse> found = find(site, path_of(exchange.target()));
    if (!found) {
      return error_response({grpc::NOT_FOUND,
                             "this port serves the web page at /, REST under /v1, /openapi.json, "
                             "/job.schema.json, /metrics, /healthz and /readyz"});
    }
    return exchange.method() == "GET" || exchange.method() == "HEAD" ? *found : wrong_method_response("GET, HEAD");
  } catch (const std::exception& error) {
    log_warning("{} failed: {}", path_of(exchange.target()), error.what());
    return error_response({grpc::INTERNAL, "see the daemon's log"});
  }
}

}  // namespace

void Site::serve(HttpExchange& exchange) const { exchange.respond(answer(*this, exchange)); }

}  // namespace traind
