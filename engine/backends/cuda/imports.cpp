#include "engine/backends/cuda/imports.h"

#include <dlfcn.h>

#include "base/error.h"

namespace traind::gpu::cuda {

void open_library(const std::string& file) {
  if (::dlopen(file.c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr) return;
  fail(ErrorCode::kFailedPrecondition, "{}; install {}, or add its folder to the daemon's LD_LIBRARY_PATH", ::dlerror(),
       file);
}

void* find_function(const char* name) {
  void* function = ::dlsym(RTLD_DEFAULT, name);
  if (function == nullptr) fail(ErrorCode::kFailedPrecondition, "its library lacks {}; update it", name);
  return function;
}

}  // namespace traind::gpu::cuda
