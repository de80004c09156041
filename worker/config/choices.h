#pragma once

#include <string>
#include <utility>
#include <vector>

#include "traind/v1/job.pb.h"

namespace traind {

// What was chosen for the fields that a job left open, and why.
using Choices = std::vector<v1::Choice>;

inline void add_choice(Choices& choices, std::string field, std::string value, std::string reason) {
  v1::Choice& choice = choices.emplace_back();
  choice.set_field(std::move(field));
  choice.set_value(std::move(value));
  choice.set_reason(std::move(reason));
}

}  // namespace traind
