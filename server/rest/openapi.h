#pragma once

#include <string>

namespace traind {

// The REST routes in OpenAPI 3.1, with the messages and the comments of the .proto files.
std::string openapi_document();

}  // namespace traind
