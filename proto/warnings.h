#pragma once

#include <string_view>

// The prefixes of the warnings that programs must recognise.
namespace traind {

// Among a job's warnings: a checkpoint was found damaged.
inline constexpr std::string_view kDamageWarning = "the damaged checkpoint of step";
// Among a plan's warnings: submitting the job would fail.
inline constexpr std::string_view kRefusalWarning = "this job would be refused: ";

}  // namespace traind
