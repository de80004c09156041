#include "engine/backends/cuda/imports.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/error.h"

namespace traind::gpu::cuda {
namespace {

void load(const std::string& file, int scope) {
  if (::dlopen(file.c_str(), RTLD_NOW | scope) != nullptr) return;
  fail(ErrorCode::kFailedPrecondition, "{}; install {}, or add its folder to the daemon's LD_LIBRARY_PATH", ::dlerror(),
       file);
}

}  // namespace

void open_library(const std::string& file) { load(file, RTLD_GLOBAL); }

void open_part(void* function, const std::string& file) {
  Dl_info whole{};
  ::dladdr(function, &whole);
  const std::filesystem::path beside = std::filesystem::path(whole.dli_fname).replace_filename(file);
  load(std::filesystem::exists(beside) ? beside.string() : file, RTLD_LOCAL);
}

void* find_function(const char* name) {
  void* function = ::dlsym(RTLD_DEFAULT, name);
  if (function == nullptr) fail(ErrorCode::kFailedPrecondition, "its library lacks {}; update it", name);
  return function;
}

}  // namespace traind::gpu::cuda
