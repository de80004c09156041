#pragma once

// cuDNN, cuBLASLt and NCCL are opened at run time, so that a job can do without one that is missing, and say so.

#include <string>

#include "engine/backends/gpu/vendor/api.h"

// A function of a library that open_library() has opened, and the counterparts of api.h's macros for it.
#define IMPORTED(function) (::traind::gpu::cuda::Imported<decltype(function), #function>{})
#define CALL_IMPORTED(function, ...) check(IMPORTED(function)(__VA_ARGS__), #function)
#define OWNED_IMPORTED(Handle, function) \
  ::traind::gpu::Owned<Handle, ::traind::gpu::Release<IMPORTED(function), #function>>

namespace traind::gpu::cuda {

// Opens a library from the dynamic loader's search path, and keeps it until the process ends. Throws
// kFailedPrecondition, with the remedy, if it cannot be loaded.
void open_library(const std::string& file);

// Like open_library(), for a file that the library containing `function` will later open by name. Looks in that
// library's folder first.
void open_part(void* function, const std::string& file);

// Throws kFailedPrecondition if no open library has the function.
void* find_function(const char* name);

template <typename Function, Name FunctionName>
struct Imported;

template <typename Result, typename... Parameters, Name FunctionName>
struct Imported<Result(Parameters...), FunctionName> {
  Result operator()(Parameters... arguments) const {
    static const auto function = reinterpret_cast<Result (*)(Parameters...)>(find_function(FunctionName.text));
    return function(arguments...);
  }
};

}  // namespace traind::gpu::cuda
