#include "server/rest/openapi.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "proto/schema.h"
#include "server/rest/routes.h"

namespace traind {
namespace {

namespace pb = google::protobuf;
using Body = Route::Body;
using Json = nlohmann::ordered_json;
using Reply = Route::Reply;

// What the .proto files do not know of.
constexpr const char* kFrame = R"({
  "openapi": "3.1.0",
  "info": {"title": "traind", "description": "Trains models, each within the memory that its plan promises."},
  "security": [{"token": []}],
  "paths": {},
  "components": {
    "securitySchemes": {"token": {"type": "http", "scheme": "bearer",
      "description": "A named token, or the daemon's own: its $TRAIND_TOKEN, or else the file `token` in its state directory."}},
    "responses": {"Error": {"description": "The call was refused, or failed.",
      "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}}},
    "schemas": {
      "Error": {"type": "object", "required": ["error"], "properties": {"error": {
        "type": "object", "required": ["code", "status", "message"], "properties": {
          "code": {"type": "integer", "description": "The HTTP status."},
          "status": {"type": "string", "description": "gRPC's name for it, such as NOT_FOUND."},
          "message": {"type": "string", "description": "For people: the values and, where there is one, the remedy."}}}}},
      "Files": {"type": "object", "required": ["file"], "properties": {"file": {
        "type": "array", "items": {"type": "string", "format": "binary"},
        "description": "Each part's file name is its `path`: in the predictions, or inside an uploaded folder."}}}
    }
  }
})";

Json binary() { return {{"type", "string"}, {"format", "binary"}}; }

Json parameters_of(const Route& route, const pb::Descriptor& request, SchemaMaker& schemas) {
  Json parameters = Json::array();
  for (int i = 0; i < request.field_count(); ++i) {
    const pb::FieldDescriptor& field = *request.field(i);
    const bool is_key = field.name() == route.key();
    if (!is_key && (!is_parameter(route, field) || route.body == Body::kFields)) continue;
    Json parameter{{"name", field.name()},
                   {"in", is_key ? "path" : "query"},
                   {"required", is_key},
                   {"description", comment_on(field)},
                   {"schema", schemas.of(field)}};
    if (is_key) parameter["schema"]["pattern"] = field.name() == "id" ? "^[a-z0-9]+$" : "^[A-Za-z0-9][A-Za-z0-9._@-]*$";
    if (field.is_map()) parameter.update({{"style", "deepObject"}, {"explode", true}});
    parameters.push_back(parameter);
  }
  return parameters;
}

Json body_of(const Route& route, const pb::Descriptor& request, SchemaMaker& schemas) {
  Json content;
  if (route.body == Body::kBytes) {
    content["application/octet-stream"]["schema"] = binary();
  } else if (route.body == Body::kForm) {
    content["multipart/form-data"]["schema"]["$ref"] = "#/components/schemas/Files";
  } else {
    if (route.body == Body::kFiles) content["multipart/form-data"]["schema"]["$ref"] = "#/components/schemas/Files";
    content["application/json"]["schema"] =
        schemas.of(route.body == Body::kJobFile ? *request.FindFieldByName("spec")->message_type() : request);
  }
  return {{"required", route.body != Body::kFields}, {"content", content}};
}

Json reply_of(const Route& route, const pb::Descriptor& message, SchemaMaker& schemas) {
  Json reply{{"description", comment_on(message)}};
  Json schema = binary();
  if (route.reply == Reply::kJson) {
    schema = schemas.of(message);
  } else if (route.reply == Reply::kJsonLines) {
    reply["description"] = "One " + message.name() + " a line. If the stream fails, its last line is an Error.";
    schema = {{"type", "string"}};
  } else {
    reply["description"] = "The file's own bytes. If the stream fails, the connection is cut before the last chunk.";
  }
  reply["content"][content_type(route.reply)]["schema"] = schema;
  if (route.body == Body::kFiles || route.reply == Reply::kText) {
    reply["content"][content_type(Reply::kJsonLines)]["schema"] = {
        {"type", "string"}, {"description", "The stream's own messages, one a line."}};
  }
  return reply;
}

}  // namespace

std::string openapi_document() {
  Json document = Json::parse(kFrame);
  document["info"]["version"] = TRAIND_VERSION;
  SchemaMaker schemas(document["components"]["schemas"], "#/components/schemas/");
  for (const Route& route : routes()) {
    const pb::MethodDescriptor& rpc = *documented_service().FindMethodByName(std::string(route.rpc));
    Json operation{{"operationId", rpc.name()},
                   {"description", comment_on(rpc)},
                   {"parameters", parameters_of(route, *rpc.input_type(), schemas)}};
    if (route.body != Body::kNone) operation["requestBody"] = body_of(route, *rpc.input_type(), schemas);
    operation["responses"]["200"] = reply_of(route, *rpc.output_type(), schemas);
    operation["responses"]["default"]["$ref"] = "#/components/responses/Error";
    std::string method(route.method);
    std::ranges::transform(method, method.begin(), [](unsigned char letter) { return std::tolower(letter); });
    document["paths"][std::string(route.path)][method] = operation;
  }
  return document.dump(2) + '\n';
}

}  // namespace traind
