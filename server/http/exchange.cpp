#include "server/http/exchange.h"

#include <fmt/format.h>
#include <google/protobuf/wrappers.pb.h>

#include "proto/json.h"
#include "server/strings.h"

namespace traind {

HttpResponse error_response(const grpc::Status& status, std::optional<int> http_code) {
  google::protobuf::StringValue message;
  message.set_value(as_message(status.error_message()));
  HttpResponse response{.content_type = kJsonType, .status = http_code.value_or(http_status(status.error_code()))};
  response.body = fmt::format(R"({{"error": {{"code": {}, "status": "{}", "message": {}}}}})", response.status,
                              status_name(status.error_code()), to_json(message)) +
                  '\n';
  if (status.error_code() == grpc::UNAUTHENTICATED) response.headers["WWW-Authenticate"] = "Bearer";
  return response;
}

HttpResponse wrong_method_response(const std::string& allowed) {
  HttpResponse response = error_response({grpc::UNIMPLEMENTED, "this route takes only " + allowed}, 405);
  response.headers["Allow"] = allowed;
  return response;
}

}  // namespace traind
