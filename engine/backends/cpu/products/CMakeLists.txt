target_sources(traind_cpu PRIVATE
  attention.cpp convolutions.cpp gemm.cpp onednn.cpp pixel_product.cpp regions.cpp sharing.cpp softmax.cpp
  weight_product.cpp winograd.cpp winograd_strips.cpp winograd_transforms.cpp)
