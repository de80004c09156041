#pragma once

#include <google/protobuf/struct.pb.h>

#include <initializer_list>
#include <utility>

#include "client/trainctl/commands.h"
#include "client/trainctl/terminal.h"
#include "client/trainctl/views.h"
#include "proto/json.h"

// How commands print what they were asked for.
namespace traind::trainctl {

inline void print_json(const google::protobuf::Message& message) { print_result(to_json(message) + '\n'); }

// For results that no message of the API describes.
inline void print_json(std::initializer_list<std::pair<const char*, std::string>> fields) {
  google::protobuf::Struct object;
  for (const auto& [name, text] : fields) (*object.mutable_fields())[name].set_string_value(printable_lines(text));
  print_json(object);
}

template <typename Reply>
void print_reply(const Arguments& arguments, const Reply& reply) {
  arguments.json ? print_json(reply) : print_result(describe(reply));
}

}  // namespace traind::trainctl
