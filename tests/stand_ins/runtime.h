#pragma once

// What the stand-ins for CUDA's and HIP's runtimes share. It is compiled once for each.

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#else
#include <cuda_runtime_api.h>
#endif

#include "engine/backends/gpu/vendor/api.h"
#include "tests/stand_ins/context.h"
#include "tests/stand_ins/settings.h"

namespace traind::stand_ins::TRAIND_VENDOR {

using Status = RUNTIME(Error_t);

#ifdef __HIP_PLATFORM_AMD__
constexpr Vendor kVendor = Vendor::kAmd;
inline int reported_version() { return static_cast<int>(setting("hip", 60'342'134)); }
using Properties = hipDeviceProp_t;
#else
constexpr Vendor kVendor = Vendor::kNvidia;
inline int reported_version() { return CUDART_VERSION; }
using Properties = cudaDeviceProp;
#endif

// Runs a function's body, and keeps a failure for GetLastError.
Status answer(const char* function, const std::function<void()>& body);

// These are the bodies of functions that the vendors name differently.
void load_module(void** handle, const void* image);
void unload_module(void* handle);
void find_kernel(void** handle, void* module, const char* name);
void expect_kernel(const void* handle);
void launch_kernel(const void* handle, const dim3& blocks, const dim3& threads, void** parameters, size_t shared_bytes,
                   RUNTIME(Stream_t) stream);

}  // namespace traind::stand_ins::TRAIND_VENDOR
