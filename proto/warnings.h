#pragma once

#include <string_view>

// How the warnings start that a program has to tell from the others.
namespace traind {

// Of a job.
inline constexpr std::string_view kDamageWarning = "the damaged checkpoint of step";
// Of a plan.
inline constexpr std::string_view kRefusalWarning = "this job would be refused: ";

}  // namespace traind
