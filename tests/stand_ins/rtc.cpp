// NVRTC and hipRTC. They compile for the emulator, with the host's compiler.

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hiprtc.h>
#define RTC_STATUS(name) HIPRTC_##name
#define RTC_BINARY(suffix) hiprtcGetCode##suffix
#else
#include <nvrtc.h>
#define RTC_STATUS(name) NVRTC_##name
#define RTC_BINARY(suffix) nvrtcGetCUBIN##suffix
#endif

#include <dlfcn.h>

#include <span>

#include "engine/backends/gpu/vendor/api.h"
#include "tests/emulator/host_compiler.h"
#include "tests/stand_ins/calls.h"

namespace traind::stand_ins::TRAIND_RTC {
namespace {

using Status = RTC(Result);

struct Program {
  std::string source;
  std::string binary;
  std::string log;
};

Handles<Program> programs("program");

Status answer(const char* function, const std::function<void()>& body) {
  const std::optional<Failure> failure = attempt(function, body);
  if (!failure) return RTC_STATUS(SUCCESS);
  return failure->cause == Cause::kMisuse ? RTC_STATUS(ERROR_INVALID_INPUT) : RTC_STATUS(ERROR_INTERNAL_ERROR);
}

std::string_view architecture_among(std::span<const char* const> options) {
#ifdef __HIP_PLATFORM_AMD__
  constexpr std::string_view kFlag = "--offload-arch=";
#else
  constexpr std::string_view kFlag = "--gpu-architecture=";
  // The real one would search for them, and not find a folder that only the caller's RUNPATH names.
  require(dlopen("libnvrtc-builtins.so.13.0", RTLD_NOW | RTLD_NOLOAD) != nullptr, "its builtins have not been loaded");
#endif
  for (const std::string_view option : options) {
    if (option.starts_with(kFlag)) return option.substr(kFlag.size());
  }
  throw Failure(Cause::kMisuse, "no architecture is named");
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* RTC(GetErrorString)(Status status) {
  return status == RTC_STATUS(ERROR_INVALID_INPUT) ? "invalid input" : "internal error";
}

Status RTC(Version)(int* major, int* minor) {
  return answer(__func__, [&] { std::tie(*major, *minor) = std::pair(13, 0); });
}

// The vendors' headers, and their releases, differ in what they declare constant.
#if defined(__HIP_PLATFORM_AMD__) && HIP_VERSION_MAJOR < 7
using Strings = const char**;
#else
using Strings = const char* const*;
#endif

Status RTC(CreateProgram)(RTC(Program) * handle, const char* source, const char* /*name*/, int header_count,
                          Strings /*headers*/, Strings /*header_names*/) {
  return answer(__func__, [&] {
    require(header_count == 0, "headers are not modelled");
    programs.add(handle, std::make_shared<Program>(Program{source}));
  });
}

Status RTC(DestroyProgram)(RTC(Program) * handle) {
  return answer(__func__, [&] { programs.release(*handle); });
}

Status RTC(CompileProgram)(RTC(Program) handle, int count, Strings options) {
  return answer(__func__, [&] {
    const auto program = programs.find(handle);
    const std::string mark = fmt::format("\n[[gnu::used]] static const char kMark[] = \"compiled for {}.\";\n",
                                         architecture_among({options, static_cast<size_t>(count)}));
    try {
      program->binary = emulator::HostCompiler().compile(program->source + mark, {});
    } catch (const Error& error) {
      program->log = error.what();
      throw;
    }
  });
}

Status RTC(GetProgramLogSize)(RTC(Program) handle, size_t* size) {
  return answer(__func__, [&] { *size = programs.find(handle)->log.size() + 1; });
}

Status RTC(GetProgramLog)(RTC(Program) handle, char* log) {
  return answer(__func__, [&] { *std::ranges::copy(programs.find(handle)->log, log).out = '\0'; });
}

Status RTC_BINARY(Size)(RTC(Program) handle, size_t* size) {
  return answer(__func__, [&] { *size = programs.find(handle)->binary.size(); });
}

Status RTC_BINARY()(RTC(Program) handle, char* binary) {
  return answer(__func__, [&] { std::ranges::copy(programs.find(handle)->binary, binary); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace traind::stand_ins::TRAIND_RTC
