#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace traind {

// What a client can learn from a daemon's state directory. Nothing here writes to it.

struct LocalDaemon {
  std::string address;
  bool is_private = false;  // Started by a trainctl, and gone when that one ends.
  std::string certificate;  // In PEM; empty if it does not use TLS.
  // The machine that it runs on, if that is another. Its `address` is then empty unless other machines can reach it.
  std::string other_host;
};

// The daemon that holds the directory, if one does. Waits a while for one that is starting or stopping.
std::optional<LocalDaemon> find_daemon(const std::filesystem::path& state_directory);

// Throws kUnavailable, with what to do about a daemon that is on another machine.
[[noreturn]] void refuse_other_host(const LocalDaemon& daemon, const std::filesystem::path& state_directory);

// $TRAIND_TOKEN, else the directory's token; empty if there is neither.
std::string find_token(const std::filesystem::path& state_directory);

}  // namespace traind
