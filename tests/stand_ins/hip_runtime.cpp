// The functions that HIP's runtime has and CUDA's has not, or not by these names.

#include "tests/stand_ins/runtime.h"

namespace traind::stand_ins::hip {

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

Status hipHostMalloc(void** start, size_t bytes, unsigned /*flags*/) {
  return answer(__func__, [&] { *start = current(kVendor).allocate_pinned(static_cast<int64_t>(bytes)); });
}

Status hipHostFree(void* start) {
  return answer(__func__, [&] { current(kVendor).free_pinned(start); });
}

Status hipModuleLoadData(hipModule_t* module, const void* image) {
  return answer(__func__, [&] { load_module(reinterpret_cast<void**>(module), image); });
}

Status hipModuleUnload(hipModule_t module) {
  return answer(__func__, [&] { unload_module(module); });
}

Status hipModuleGetFunction(hipFunction_t* kernel, hipModule_t module, const char* name) {
  return answer(__func__, [&] { find_kernel(reinterpret_cast<void**>(kernel), module, name); });
}

Status hipModuleLaunchKernel(hipFunction_t kernel, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                             unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                             hipStream_t stream, void** parameters, void** extra) {
  return answer(__func__, [&] {
    require(extra == nullptr, "parameters in one buffer are not modelled");
    require(uint64_t{blocks_x} * threads_x < uint64_t{1} << 32, "a grid has fewer than 2^32 threads along an axis");
    launch_kernel(kernel, {blocks_x, blocks_y, blocks_z}, {threads_x, threads_y, threads_z}, parameters, shared_bytes,
                  stream);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace traind::stand_ins::hip
