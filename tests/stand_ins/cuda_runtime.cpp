// The functions that CUDA's runtime has and HIP's has not, or not by these names.

#include "tests/stand_ins/runtime.h"

namespace traind::stand_ins::cuda {

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

Status cudaHostAlloc(void** start, size_t bytes, unsigned /*flags*/) {
  return answer(__func__, [&] { *start = current(kVendor).allocate_pinned(static_cast<int64_t>(bytes)); });
}

Status cudaFreeHost(void* start) {
  return answer(__func__, [&] { current(kVendor).free_pinned(start); });
}

Status cudaLibraryLoadData(cudaLibrary_t* library, const void* image, cudaJitOption* /*options*/, void** /*values*/,
                           unsigned /*count*/, cudaLibraryOption* /*library_options*/, void** /*library_values*/,
                           unsigned /*library_count*/) {
  return answer(__func__, [&] { load_module(reinterpret_cast<void**>(library), image); });
}

Status cudaLibraryUnload(cudaLibrary_t library) {
  return answer(__func__, [&] { unload_module(library); });
}

Status cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  return answer(__func__, [&] { find_kernel(reinterpret_cast<void**>(kernel), library, name); });
}

Status cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  return answer(__func__, [&] {
    expect_kernel(kernel);
    *attributes = {};
  });
}

Status cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** parameters, size_t shared_bytes,
                        cudaStream_t stream) {
  return answer(__func__, [&] { launch_kernel(kernel, blocks, threads, parameters, shared_bytes, stream); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace traind::stand_ins::cuda
