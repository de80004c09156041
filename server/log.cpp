#include "server/log.h"

#include <spdlog/cfg/env.h>
#include <spdlog/sinks/rotating_file_sink.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cctype>

namespace traind {

void start_log(const std::filesystem::path& file) {
  constexpr size_t kFileBytes = 8 << 20;
  spdlog::set_default_logger(file.empty() ? spdlog::stderr_color_mt("traind")
                                          : spdlog::rotating_logger_mt("traind", file.string(), kFileBytes, 1));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %v");
  spdlog::flush_on(spdlog::level::debug);
  if (!file.empty()) spdlog::set_error_handler([](const std::string&) {});  // On a full disk, the lines are lost.
  spdlog::cfg::load_env_levels();
}

void write_log(LogLevel level, std::string line) {
  std::ranges::replace_if(line, [](unsigned char byte) { return std::iscntrl(byte) != 0; }, ' ');
  switch (level) {
    case LogLevel::kDebug: return spdlog::debug(line);
    case LogLevel::kInfo: return spdlog::info(line);
    case LogLevel::kWarning: return spdlog::warn(line);
  }
}

}  // namespace traind
