#include "engine/backends/gpu/platform.h"

#include <dlfcn.h>

#include "base/environment.h"
#include "base/error.h"

namespace traind::gpu {
namespace {

namespace fs = std::filesystem;

fs::path module_folder() {
  std::string chosen = environment_variable("TRAIND_GPU_MODULES");
  if (!chosen.empty()) return chosen;
  return fs::read_symlink("/proc/self/exe").parent_path().replace_filename("lib");
}

}  // namespace

Platform& load_platform(std::string_view name) {
  const fs::path path = module_folder() / fmt::format("libtraind-{}.so", name);
  if (std::error_code ignored; !fs::exists(path, ignored)) {
    fail(ErrorCode::kUnavailable, "the {} back end was not built: there is no {}; install its SDK and build again",
         name, path.string());
  }
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module ? dlsym(module, "traind_gpu_platform") : nullptr;
  if (!entry) {
    fail(ErrorCode::kUnavailable,
         "the {} back end cannot be loaded: {}; if a library is missing, install it or add its folder to "
         "LD_LIBRARY_PATH",
         name, dlerror());
  }
  return *reinterpret_cast<decltype(&traind_gpu_platform)>(entry)();
}

}  // namespace traind::gpu
