// The online softmax of attention.cuh on matrix instructions. See attention_mma_tiles.cuh and attention_masks.cuh; also
// needs kLastTiles, the tiles of 16 keys in the last stage, and the layouts `q`, `k`, `v` and `y`.

struct Stage {
  Tile<kStreamed> keys;
  Tile<kStreamed> values;
};

// Calls meanwhile() while the tokens are on their way.
template <typename Meanwhile>
DEVICE void fill(Stage& stage, const Tokens<const T>& keys, const Tokens<const T>& values, Index first,
                 Meanwhile meanwhile) {
  Copy<kStreamed> of_keys, of_values;
  of_keys.start(stage.keys, keys, first);
  of_values.start(stage.values, values, first);
  meanwhile();
  of_keys.finish(stage.keys);
  of_values.finish(stage.values);
  land_copies();
}

// A warp's queries, and what they have gathered so far.
class Queries {
 public:
  DEVICE Queries(const Tile<kOwned>& tile, const Masks& masks, Index first) : masks_(masks), first_(first) {
    UNROLL for (int i = 0; i < kWarpTiles; ++i) {
      UNROLL for (int e = 0; e < kHeadTiles; ++e) queries_[i][e] = load_left<true>(tile, owned_row(i), e * 16);
      UNROLL for (int r = 0; r < kLaneRows; ++r) largest_[i][r] = -infinity();
    }
  }

  // Of the stage's first Tiles tiles, the last has only `last_keys` keys.
  template <int Tiles>
  DEVICE void attend_to(const Stage& stage, Index first_key, u32 last_keys, float scale) {
    const auto key = [&](int j, int n) { return first_key + Index(j * 16 + Accumulator::column(n)); };
    Accumulator scores[kWarpTiles][Tiles] = {};
    UNROLL for (int e = 0; e < kHeadTiles; ++e) {
      UNROLL for (int j = 0; j < Tiles; ++j) {
        const RightFragment keys = load_right<true>(stage.keys, j * 16, e * 16);
        UNROLL for (int i = 0; i < kWarpTiles; ++i) multiply_add(scores[i][j], queries_[i][e], keys);
      }
    }
    UNROLL for (int i = 0; i < kWarpTiles; ++i) {
      UNROLL for (int n = 0; n < kLaneSums; ++n) {
        UNROLL for (int j = 0; j < Tiles; ++j) scores[i][j].v[n] *= scale * kLog2OfE;
        if constexpr (kIsMasked) {
          UNROLL for (int j = 0; j < Tiles; ++j) scores[i][j].v[n] += masks_.added(query(i, n), key(j, n)) * kLog2OfE;
        }
        if (last_keys < 16 && Accumulator::column(n) >= last_keys) scores[i][Tiles - 1].v[n] = -infinity();
      }
      exponentiate(i, scores[i]);
      if constexpr (kDrops) {
        UNROLL for (int n = 0; n < kLaneSums; ++n) {
          UNROLL for (int j = 0; j < Tiles; ++j) scores[i][j].v[n] *= masks_.kept(query(i, n), key(j, n));
        }
      }
    }
    UNROLL for (int j = 0; j < Tiles; ++j) {
      LeftFragment weights[kWarpTiles];
      UNROLL for (int i = 0; i < kWarpTiles; ++i) weights[i] = as_left(scores[i][j]);
      UNROLL for (int e = 0; e < kHeadTiles; ++e) {
        const RightFragment values = load_right<false>(stage.values, e * 16, j * 16);
        UNROLL for (int i = 0; i < kWarpTiles; ++i) multiply_add(outputs_[i][e], weights[i], values);
      }
    }
  }

  // Leaves the outputs in `tile`. `log_sums` starts at the block's first query, and has room for `count`.
  DEVICE void finish(Tile<kOwned>& tile, float* log_sums, Index count) {
    UNROLL for (int i = 0; i < kWarpTiles; ++i) {
      float sums[kLaneRows];
      UNROLL for (int r = 0; r < kLaneRows; ++r) sums[r] = row_sum(totals_[i][r]);
      UNROLL for (int n = 0; n < kLaneSums; ++n) {
        const int r = Accumulator::lane_row(n);
        const int row = owned_row(i) + Accumulator::row(n);
        if (Accumulator::column(n) == 0 && row < count) {
          log_sums[row] = is_blind(sums[r]) ? 0.0f : largest_[i][r] * (1 / kLog2OfE) + logf(sums[r]);
        }
        UNROLL for (int e = 0; e < kHeadTiles; ++e) outputs_[i][e].v[n] *= is_blind(sums[r]) ? 0.0f : 1 / sums[r];
      }
      round_into(tile, owned_row(i), outputs_[i]);
    }
  }

 private:
  DEVICE Index query(int i, int n) const { return first_ + Index(owned_row(i) + Accumulator::row(n)); }

  // Turns scores into weights, and shrinks what has been gathered if one of them is the largest so far.
  template <int Tiles>
  DEVICE void exponentiate(int i, Accumulator (&scores)[Tiles]) {
    UNROLL for (int r = 0; r < kLaneRows; ++r) {
      float top = largest_[i][r];
      UNROLL for (int n = 0; n < kLaneSums; ++n) {
        if (Accumulator::lane_row(n) != r) continue;
        UNROLL for (int j = 0; j < Tiles; ++j) top = fmaxf(top, scores[j].v[n]);
      }
      top = row_max(top);
      const float shrink = power_of_two(largest_[i][r] - shift_for(top));
      largest_[i][r] = top;
      totals_[i][r] *= shrink;
      UNROLL for (int n = 0; n < kLaneSums; ++n) {
        if (Accumulator::lane_row(n) != r) continue;
        UNROLL for (int e = 0; e < kHeadTiles; ++e) outputs_[i][e].v[n] *= shrink;
        UNROLL for (int j = 0; j < Tiles; ++j) {
          scores[j].v[n] = power_of_two(scores[j].v[n] - shift_for(top));
          totals_[i][r] += scores[j].v[n];
        }
      }
    }
  }

  const Masks& masks_;
  Index first_;  // The block's first query.
  LeftFragment queries_[kWarpTiles][kHeadTiles];
  Accumulator outputs_[kWarpTiles][kHeadTiles] = {};
  float largest_[kWarpTiles][kLaneRows];
  float totals_[kWarpTiles][kLaneRows] = {};  // Of the weights, over this lane's columns.
};

RESIDENT_KERNEL(kThreads, kResidentBlocks)(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v,
                                           T* __restrict__ y, float* __restrict__ log_sums,
                                           const float* __restrict__ bias, const float* __restrict__ seeds,
                                           const Sizes sizes) {
  __shared__ Tile<kOwned> owned;
  __shared__ Stage stages[2];
  const Work work(sizes);
  const Index first_query = work.block * kOwned;
  const Tokens<const T> keys = work.tokens(k, sizes.k);
  const Tokens<const T> values = work.tokens(v, sizes.v);
  fill(stages[0], keys, values, 0, [&] {
    Copy<kOwned> copy;
    copy.start(owned, work.tokens(q, sizes.q), first_query);
    copy.finish(owned);
  });

  const Masks masks(bias, seeds, sizes, work.sample, work.head);
  Queries queries(owned, masks, first_query);
  const bool has_queries = first_query + owned_row() < sizes.q.tokens;  // Otherwise the warp only helps to copy.
  int full = 0;
  Index next = kStreamed;
  const auto sees_stage = [&] { return !kIsCausal || next - kStreamed < first_query + kOwned; };
  UNROLL_BY(1) for (; next < sizes.k.tokens && sees_stage(); next += kStreamed, full ^= 1) {
    fill(stages[full ^ 1], keys, values, next, [&] {
      if (has_queries) queries.attend_to<kStreamed / 16>(stages[full], next - kStreamed, 16, sizes.scale);
    });
  }
  if (has_queries) {
    if (sees_stage()) {
      queries.attend_to<kLastTiles>(stages[full], next - kStreamed, (sizes.k.tokens - 1) % 16 + 1, sizes.scale);
    }
    queries.finish(owned, log_sums + (work.sample * sizes.heads.value + work.head) * sizes.q.tokens + first_query,
                   sizes.q.tokens - first_query);
  }
  __syncthreads();
  store_tokens(owned, work.tokens(y, sizes.y), first_query);
}
