#pragma once

#include <fcntl.h>

#include <cstdlib>
#include <string_view>

#include "base/error.h"
#include "base/file.h"
#include "base/scratch_folder.h"

namespace traind::fuzz {

// Each target defines this. It may throw an Error that blames the input. Anything else that it throws is a finding.
void parse(std::string_view input);

inline const std::filesystem::path& folder() {
  static const ScratchFolder scratch("traind-fuzz");
  return scratch.path();
}

// Makes a file in folder(), and opens it for reading.
inline File file_of(const char* name, std::string_view contents) {
  std::filesystem::remove(folder() / name);  // ext4 would flush a file that is truncated and written again.
  File file = File::open(folder() / name, O_RDWR | O_CREAT | O_EXCL);
  file.write(std::as_bytes(std::span(contents)));
  return file;
}

// For what must hold of any input that was accepted. A refusal in it is a finding, too.
template <typename Check>
void require(Check check) noexcept {
  if (!check()) std::abort();
}

inline int accepted = 0;
// NOLINTNEXTLINE(misc-definitions-in-headers): each target is one file.
int accepted_inputs() { return accepted; }

}  // namespace traind::fuzz

// NOLINTNEXTLINE(misc-definitions-in-headers, readability-identifier-naming): each target is one file.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using traind::ErrorCode;
  try {
    traind::fuzz::parse({reinterpret_cast<const char*>(data), size});
    ++traind::fuzz::accepted;
  } catch (const traind::Error& error) {
    if (error.code() != ErrorCode::kInvalidArgument && error.code() != ErrorCode::kDataLoss) throw;
  }
  return 0;
}
