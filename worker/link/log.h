#pragma once

#include <fmt/core.h>

#include <cstdio>

namespace traind {

// Writes a line to standard error, which is the job's log.
template <typename... Args>
void log(fmt::format_string<Args...> format, Args&&... args) {
  std::fputs((fmt::format(format, std::forward<Args>(args)...) + "\n").c_str(), stderr);
}

}  // namespace traind
