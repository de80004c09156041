traind_library(gpu_layers
  SOURCES attention.cpp convolution.cpp depthwise.cpp gather.cpp gemm.cpp layers.cpp matmul.cpp pooling.cpp source.cpp
    ../sizes.cpp carried.cpp gemm_mma.cpp mma.cpp
    ../fused/mapping.cpp ../fused/pass_code.cpp
    attention_mma.cpp
  PUBLIC traind_passes)

set(kernels
  attention_mma attention_mma_gradient attention_mma_tiles
  access attention attention_gradient attention_tiles depthwise depthwise_weight_gradient gemm matrix patches phases
  attention_bias_gradient attention_masks gather pooling strips sum_splits window
  gemm_mma gemm_mma_block mma mma_amd mma_cdna mma_nvidia mma_rdna)
list(TRANSFORM kernels REPLACE .+ ${CMAKE_CURRENT_SOURCE_DIR}/../kernels/\\0.cuh)
traind_embed(traind_gpu_layers ${kernels})
