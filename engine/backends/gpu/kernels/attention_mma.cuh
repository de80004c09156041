// The online softmax of attention.cuh on matrix instructions. See attention_mma_tiles.cuh; also needs kLastTiles, the
// tiles of 16 keys in the last stage, and the layouts `q`, `k`, `v` and `y`.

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
  DEVICE explicit Queries(const Tile<kOwned>& tile) {
    UNROLL for (int i = 0; i < kWarpTiles; ++i) {
      UNROLL for (int e = 0; e < kHeadTiles; ++e) queries_[i][e] = load_left<true>(tile, owned_row(i), e * 16);
      UNROLL for (int r = 0; r < kLaneRows; ++r) largest_[i][r] = -infinity();
    }
  }

  // Of the stage's first Tiles tiles, the last has only `last_keys` keys.
  template <int Tiles>
  DEVICE void attend_to(const Stage& stage, u32 last_keys, float scale) {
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
        if (last_keys < 16 && Accumulator::column(n) >= last_keys) scores[i][Tiles - 1].v[n] = -infinity();
      }
      exponentiate(i, scores[i]);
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
        if (Accumulator::column(n) == 0 && row < count) log_sums[row] = largest_[i][r] * (1 / kLog2OfE) + logf(sums[r]);
        UNROLL for (int e = 0; e < kHeadTiles; ++e) outputs_[i][e].v[n] *= 1 / sums[r];
      }
      round_into(tile, owned_row(i), outputs_[i]);
    }
  }

 private:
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
      const float shrink = power_of_two(largest_[i][r] - top);
      largest_[i][r] = top;
      totals_[i][r] *= shrink;
      UNROLL for (int n = 0; n < kLaneSums; ++n) {
        if (Accumulator::lane_row(n) != r) continue;
        UNROLL for (int e = 0; e < kHeadTiles; ++e) outputs_[i][e].v[n] *= shrink;
        UNROLL for (int j = 0; j < Tiles; ++j) {
          scores[j].v[n] = power_of_two(scores[j].v[n] - top);
          totals_[i][r] += scores[j].v[n];
        }
      }
    }
  }

  LeftFragment queries_[kWarpTiles][kHeadTiles];
  Accumulator outputs_[kWarpTiles][kHeadTiles] = {};
  float largest_[kWarpTiles][kLaneRows];
  float totals_[kWarpTiles][kLaneRows] = {};  // Of the weights, over this lane's columns.
};

RESIDENT_KERNEL(kThreads, kResidentBlocks)(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v,
                                           T* __restrict__ y, float* __restrict__ log_sums, const Sizes sizes) {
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

  Queries queries(owned);
  const bool has_queries = first_query + owned_row() < sizes.q.tokens;  // Otherwise the warp only helps to copy.
  int full = 0;
  UNROLL_BY(1) for (Index next = kStreamed; next < sizes.k.tokens; next += kStreamed, full ^= 1) {
    fill(stages[full ^ 1], keys, values, next, [&] {
      if (has_queries) queries.attend_to<kStreamed / 16>(stages[full], 16, sizes.scale);
    });
  }
  if (has_queries) {
    queries.attend_to<kLastTiles>(stages[full], (sizes.k.tokens - 1) % 16 + 1, sizes.scale);
    queries.finish(owned, log_sums + (work.sample * sizes.heads.value + work.head) * sizes.q.tokens + first_query,
                   sizes.q.tokens - first_query);
  }
  __syncthreads();
  store_tokens(owned, work.tokens(y, sizes.y), first_query);
}
