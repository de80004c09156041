target_sources(traind_cpu PRIVATE
  attention.cpp convolutions.cpp gemm.cpp onednn.cpp pixel_gemm.cpp weight_gradient.cpp)
