// Attention's gradient, in two launches so that every sum has one owner. In the first, blocks own queries and give dq;
// in the second (kOwnsKeys) they own keys and give dk and dv. The first also leaves `means` for the second: for each
// query, dy . y, which is the mean of dy . v under its probabilities.
// See attention_tiles.cuh; also needs `scale`, the strides of `log_sums`, the `result` and `dv`, and the sequences
// Queries, Keys, Values, Outputs and OutputGradients.

DEVICE Index query_tokens(const Work& work) { return work.sizes.layout_of_Queries.tokens; }

// The query at an entry of the tile. Past the end it is the last, and the entry has no effect.
DEVICE Index query_at(const Work& work, Index first_streamed, int i, int j) {
  return minimum(kOwnsKeys ? first_streamed + tile_column(j) : work.token(i), query_tokens(work) - 1);
}

template <typename QuerySide, typename KeySide>
DEVICE Dots dots_of(Tiles& tiles, const Work& work, Index first_streamed, const QuerySide& queries,
                    const KeySide& keys) {
  if constexpr (kOwnsKeys) {
    return Dots(tiles, keys, work.first_owned, queries, first_streamed);
  } else {
    return Dots(tiles, queries, work.first_owned, keys, first_streamed);
  }
}

// `d_owned` is dq or dk. Only the second launch writes `dv`.
RESIDENT_KERNEL(kThreads, kResidentBlocks)(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v,
                                           const T* __restrict__ y, const float* __restrict__ log_sums,
                                           const T* __restrict__ dy, float* __restrict__ means, T* __restrict__ d_owned,
                                           T* __restrict__ dv, const Sizes sizes) {
  __shared__ Tiles tiles;
  const Work work(sizes);
  const Queries queries(q, work);
  const Keys keys(k, work);
  const OutputGradients output_gradients(dy, work);
  log_sums += work.sample * sizes.log_sums.sample + work.head * sizes.log_sums.head;
  means += (work.sample * sizes.heads.value + work.head) * query_tokens(work);

  float owned_means[kTeamRows] = {};
  if constexpr (!kOwnsKeys) {
    UNROLL for (int i = 0; i < kTeamRows; ++i) {
      const Index query = query_at(work, 0, i, 0);
      float sum = 0;
      for (int e = team_member(); e < kHeadSize; e += kTeamSize) {
        sum = fmaf(output_gradients.scalar(query, e), Outputs(y, work).scalar(query, e), sum);
      }
      owned_means[i] = team_sum(sum);
      if (work.speaks_for(i)) means[query] = owned_means[i];
    }
  }

  Blend owned_gradient;
  Blend value_gradient;
  UNROLL_BY(1) for (Index first = 0; first < sizes.streamed_tokens; first += kStreamed) {
    const Dots scores = dots_of(tiles, work, first, queries, keys);
    UNROLL for (int i = 0; i < kTeamRows; ++i) {
      UNROLL for (int j = 0; j < kThreadColumns; ++j) {
        const float log_sum = log_sums[query_at(work, first, i, j) * sizes.log_sums.token];
        const float probability = expf(scores.v[i][j] * sizes.scale - log_sum);
        tiles.weights[tile_row(i)][tile_column(j)] =
            first + tile_column(j) < sizes.streamed_tokens ? probability : 0.0f;
      }
    }
    if constexpr (kOwnsKeys) value_gradient.add(tiles, output_gradients, first);

    // Turns each probability into the gradient of its dot product.
    const Dots d_probabilities = dots_of(tiles, work, first, output_gradients, Values(v, work));
    UNROLL for (int i = 0; i < kTeamRows; ++i) {
      UNROLL for (int j = 0; j < kThreadColumns; ++j) {
        const float mean = kOwnsKeys ? means[query_at(work, first, i, j)] : owned_means[i];
        tiles.weights[tile_row(i)][tile_column(j)] *= sizes.scale * (d_probabilities.v[i][j] - mean);
      }
    }
    if constexpr (kOwnsKeys) {
      owned_gradient.add(tiles, queries, first);
    } else {
      owned_gradient.add(tiles, keys, first);
    }
  }
  owned_gradient.store(d_owned, sizes.result, work);
  if constexpr (kOwnsKeys) value_gradient.store(dv, sizes.dv, work);
}
