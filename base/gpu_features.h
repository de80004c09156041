#pragma once

#include <set>
#include <string>

namespace traind {

// What --gpu-disable can turn off. `matrix` stands for every kernel that uses matrix instructions (tensor cores).
using GpuFeatures = std::set<std::string, std::less<>>;
inline const GpuFeatures kGpuFeatures{"cublaslt", "cudnn", "cudnn-attention", "graphs", "matrix"};

}  // namespace traind
