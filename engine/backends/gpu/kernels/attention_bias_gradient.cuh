// The gradient of attention's scores. A block owns one tile of them, and adds up the samples that share it in order.
// Needs what attention_gradient.cuh does, and the sizes `key_tiles` and `sharing_samples`.

RESIDENT_KERNEL(kThreads, kResidentBlocks)(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v,
                                           const T* __restrict__ y, const float* __restrict__ log_sums,
                                           const T* __restrict__ dy, float* __restrict__ d_scores,
                                           const float* __restrict__ bias, const float* __restrict__ seeds,
                                           const Sizes sizes) {
  __shared__ Tiles tiles;
  Work work(sizes);
  const Index first = take_digit(work.sample, sizes.key_tiles) * kStreamed;
  d_scores += (work.sample * sizes.heads.value + work.head) * sizes.owned_tokens * sizes.streamed_tokens;

  float sums[kTeamRows][kThreadColumns] = {};
  UNROLL_BY(1) for (const Index end = work.sample + sizes.sharing_samples; work.sample < end; ++work.sample) {
    const Masks masks(bias, seeds, sizes, work.sample, work.head);
    const OutputGradients output_gradients(dy, work);
    const Dots scores(tiles, Queries(q, work), work.first_owned, Keys(k, work), first);
    const Dots d_probabilities(tiles, output_gradients, work.first_owned, Values(v, work), first);
    UNROLL for (int i = 0; i < kTeamRows; ++i) {
      const Index query = minimum(work.token(i), sizes.owned_tokens - 1);
      const float mean = team_dot(output_gradients, Outputs(y, work), query);
      const float log_sum = log_sums[work.sample * sizes.log_sums.sample + work.head * sizes.log_sums.head +
                                     query * sizes.log_sums.token];
      UNROLL for (int j = 0; j < kThreadColumns; ++j) {
        const Index key = first + tile_column(j);
        const float probability = expf(scores.v[i][j] * sizes.scale + masks.added(query, key) - log_sum);
        sums[i][j] += probability * ((kDrops ? masks.kept(query, key) : 1.0f) * d_probabilities.v[i][j] - mean);
      }
    }
  }
  UNROLL for (int i = 0; i < kTeamRows; ++i) {
    UNROLL for (int j = 0; j < kThreadColumns; ++j) {
      const Index key = first + tile_column(j);
      if (work.token(i) < sizes.owned_tokens && key < sizes.streamed_tokens) {
        d_scores[work.token(i) * sizes.streamed_tokens + key] = sums[i][j];
      }
    }
  }
}
