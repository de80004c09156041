// Attention's gradient, in two launches so that every sum has one owner. In the first, blocks own queries and give dq;
// in the second (kOwnsKeys) they own keys and give dk and dv. The first also leaves `means` for the second: for each
// query, dy . y, which is the mean of dy . v under its probabilities.
// See attention_tiles.cuh and attention_masks.cuh; also needs `scale`, the strides of `log_sums`, the `result` and
// `dv`, and the sequences Queries, Keys, Values, Outputs and OutputGradients.

DEVICE Index query_tokens(const Work& work) { return work.sizes.layout_of_Queries.tokens; }

// The query at an entry of the tile. Past the end it is the last, and the entry has no effect.
DEVICE Index query_at(const Work& work, Index first_streamed, int i, int j) {
  return minimum(kOwnsKeys ? first_streamed + tile_column(j) : work.token(i), query_tokens(work) - 1);
}

DEVICE Index key_at(const Work& work, Index first_streamed, int i, int j) {
  return kOwnsKeys ? work.token(i) : first_streamed + tile_column(j);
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
                                           T* __restrict__ dv, const float* __restrict__ bias,
                                           const float* __restrict__ seeds, const Sizes sizes) {
  __shared__ Tiles tiles;
  const Work work(sizes);
  const Masks masks(bias, seeds, sizes, work.sample, work.head);
  const Queries queries(q, work);
  const Keys keys(k, work);
  const OutputGradients output_gradients(dy, work);
  log_sums += work.sample * sizes.log_sums.sample + work.head * sizes.log_sums.head;
  means += (work.sample * sizes.heads.value + work.head) * query_tokens(work);

  float owned_means[kTeamRows] = {};
  if constexpr (!kOwnsKeys) {
    UNROLL for (int i = 0; i < kTeamRows; ++i) {
      const Index query = query_at(work, 0, i, 0);
      owned_means[i] = team_dot(output_gradients, Outputs(y, work), query);
      if (work.speaks_for(i)) means[query] = owned_means[i];
    }
  }

  Blend owned_gradient;
  Blend value_gradient;
  const Index end = end_of_needed<kOwnsKeys>(work.first_owned, kOwned, sizes.streamed_tokens);
  UNROLL_BY(1) for (Index first = first_needed<kOwnsKeys>(work.first_owned); first < end; first += kStreamed) {
    const auto kept = [&](int i, int j) { return masks.kept(query_at(work, first, i, j), key_at(work, first, i, j)); };
    Dots scores = dots_of(tiles, work, first, queries, keys);
    UNROLL for (int i = 0; i < kTeamRows; ++i) {
      UNROLL for (int j = 0; j < kThreadColumns; ++j) {
        const Index query = query_at(work, first, i, j);
        float log_sum = log_sums[query * sizes.log_sums.token];
        if constexpr (kIsMasked) log_sum -= masks.added(query, key_at(work, first, i, j));
        const float probability = expf(scores.v[i][j] * sizes.scale - log_sum);
        scores.v[i][j] = first + tile_column(j) < sizes.streamed_tokens ? probability : 0.0f;
        tiles.weights[tile_row(i)][tile_column(j)] = kDrops ? scores.v[i][j] * kept(i, j) : scores.v[i][j];
      }
    }
    if constexpr (kOwnsKeys) value_gradient.add(tiles, output_gradients, first);

    // Turns each probability into the gradient of its dot product.
    const Dots d_probabilities = dots_of(tiles, work, first, output_gradients, Values(v, work));
    UNROLL for (int i = 0; i < kTeamRows; ++i) {
      UNROLL for (int j = 0; j < kThreadColumns; ++j) {
        const float mean = kOwnsKeys ? means[query_at(work, first, i, j)] : owned_means[i];
        float& weight = tiles.weights[tile_row(i)][tile_column(j)];
        if constexpr (kDrops) {
          weight = sizes.scale * (weight * d_probabilities.v[i][j] - scores.v[i][j] * mean);
        } else {
          weight *= sizes.scale * (d_probabilities.v[i][j] - mean);
        }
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
