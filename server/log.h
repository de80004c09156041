#pragma once

#include <fmt/core.h>

#include <filesystem>
#include <string>
#include <utility>

// The daemon's own log. Thread-safe. Control codes become spaces, so users' text cannot forge a line.
namespace traind {

enum class LogLevel { kDebug, kInfo, kWarning };

// Sends the log to `file`, or to standard error if that is empty. Call it before any thread starts.
void start_log(const std::filesystem::path& file);

void write_log(LogLevel level, std::string line);

template <typename... Args>
void log_info(fmt::format_string<Args...> format, Args&&... args) {
  write_log(LogLevel::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void log_warning(fmt::format_string<Args...> format, Args&&... args) {
  write_log(LogLevel::kWarning, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace traind
