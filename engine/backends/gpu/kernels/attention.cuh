// Attention with an online softmax: a block owns queries, and rescales what it has gathered whenever a larger score
// appears. See attention_tiles.cuh and attention_masks.cuh; also needs `scale`, the strides of the `result`, and the
// sequences Queries, Keys and Values.

RESIDENT_KERNEL(kThreads, kResidentBlocks)(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v,
                                           T* __restrict__ y, float* __restrict__ log_sums,
                                           const float* __restrict__ bias, const float* __restrict__ seeds,
                                           const Sizes sizes) {
  __shared__ Tiles tiles;
  const Work work(sizes);
  const Masks masks(bias, seeds, sizes, work.sample, work.head);
  Blend output;
  float largest[kTeamRows];
  float total[kTeamRows] = {};  // Of exp(score - largest), over this thread's columns.
  UNROLL for (int i = 0; i < kTeamRows; ++i) largest[i] = -infinity();

  const Index end = end_of_needed<false>(work.first_owned, kOwned, sizes.streamed_tokens);
  UNROLL_BY(1) for (Index first = 0; first < end; first += kStreamed) {
    Dots scores(tiles, Queries(q, work), work.first_owned, Keys(k, work), first);
    UNROLL for (int i = 0; i < kTeamRows; ++i) {
      float top = largest[i];
      UNROLL for (int j = 0; j < kThreadColumns; ++j) {
        scores.v[i][j] = first + tile_column(j) < sizes.streamed_tokens ? scores.v[i][j] * sizes.scale : -infinity();
        if constexpr (kIsMasked) scores.v[i][j] += masks.added(work.token(i), first + tile_column(j));
        top = fmaxf(top, scores.v[i][j]);
      }
      top = team_max(top);
      const float shrink = expf(largest[i] - shift_for(top));
      largest[i] = top;
      total[i] *= shrink;
      output.scale_row(i, shrink);
      UNROLL for (int j = 0; j < kThreadColumns; ++j) {
        const float weight = expf(scores.v[i][j] - shift_for(top));
        tiles.weights[tile_row(i)][tile_column(j)] =
            kDrops ? weight * masks.kept(work.token(i), first + tile_column(j)) : weight;
        total[i] += weight;
      }
    }
    output.add(tiles, Values(v, work), first);
  }

  float* head_log_sums = log_sums + (work.sample * sizes.heads.value + work.head) * sizes.owned_tokens;
  UNROLL for (int i = 0; i < kTeamRows; ++i) {
    const float sum = team_sum(total[i]);
    output.scale_row(i, is_blind(sum) ? 0.0f : 1 / sum);
    if (work.speaks_for(i)) head_log_sums[work.token(i)] = is_blind(sum) ? 0.0f : largest[i] + logf(sum);
  }
  output.store(y, sizes.result, work);
}
