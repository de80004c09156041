#pragma once

#include <functional>
#include <span>
#include <string_view>

namespace google::protobuf {
class FieldDescriptor;
}

namespace traind {

class JobService;
class RestCall;

// How one RPC of JobService looks over HTTP. Both the dispatch and the OpenAPI document are made from these.
struct Route {
  // What the request's body holds. The key is in the path, and the other fields are in the query.
  enum class Body { kNone, kJobFile, kFields, kFiles, kForm, kBytes };
  enum class Reply { kJson, kJsonLines, kText, kBytes };

  std::string_view rpc;
  std::string_view method;
  std::string_view path;
  std::function<void(JobService&, RestCall&)> handle;
  Body body = Body::kNone;
  Reply reply = Reply::kJson;

  // The request's field that the path holds, such as "id". Empty if there is none.
  std::string_view key() const;
};

std::span<const Route> routes();

const char* content_type(Route::Reply reply);

// Whether a URL's query string can set this field of a request.
bool is_parameter(const Route& route, const google::protobuf::FieldDescriptor& field);

}  // namespace traind
