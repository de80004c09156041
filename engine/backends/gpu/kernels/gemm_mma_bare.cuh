// A product and nothing else. Needs gemm_mma.cuh, and kIsSplit: whether each split writes a result of its own, in fp32.

RESIDENT_KERNEL(kThreads, kResidentBlocks)(const T* __restrict__ left_data, const T* __restrict__ right_data,
                                           void* __restrict__ result, const Sizes sizes) {
  __shared__ union {
    Slice ring[kStages];
    ResultTile tile;
  } shared;

  // Blocks that run together share their rows of the left operand, which is the large one in a convolution.
  Index block = blockIdx.x;
  Corner corner;
  corner.column = take_digit(block, sizes.column_tiles) * kTileColumns;
  corner.part = take_digit(block, sizes.parts);
  corner.row = take_digit(block, sizes.row_tiles) * kTileRows;
  const Index split = block;
  const Index begin = split * sizes.split_depth;
  const Index end = minimum(begin + sizes.split_depth, depth_of(sizes, corner.part));

  LeftLoader left(left_data, sizes, corner.part, corner.row, sizes.rows, end);
  RightLoader right(right_data, sizes, corner.part, corner.column, sizes.columns, end);
  Sums sums;
  multiply(sums, shared.ring, left, right, begin, end);
  if constexpr (kIsSplit) {
    sums.store_in_fp32(static_cast<float*>(result) + split * sizes.result_count, sizes, corner);
  } else {
    __syncthreads();
    sums.round_into(shared.tile);
    __syncthreads();
    store_tile(shared.tile, static_cast<T*>(result), sizes, corner);
  }
}
