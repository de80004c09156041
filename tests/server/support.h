#pragma once

#include <google/protobuf/text_format.h>

#include <string>
#include <vector>

#include "tests/support.h"

namespace traind {

// From protobuf's text format.
template <typename Message>
Message parse(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

template <typename Messages>
std::vector<int> steps_of(const Messages& messages) {
  std::vector<int> steps;
  steps.reserve(messages.size());
  for (const auto& message : messages) steps.push_back(message.step());
  return steps;
}

}  // namespace traind
