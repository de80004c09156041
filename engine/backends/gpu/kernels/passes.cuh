// Runs the passes that fused/pass_code.h describes. Every unit holds it once, after fused.cuh.
//
// `scratch` is shared memory with room for a vector of accumulators from each thread. Whatever takes it is called by
// all threads of a block. Accumulators merge in a fixed order, so a result does not depend on which block ends last.

namespace fused {

// A batch's loads all come first: a compiler cannot move them past stores that may alias them.
template <typename Pass, typename Index = typename Pass::Position>
DEVICE void walk(Pass& pass, typename Pass::Position first, typename Pass::Position end, typename Pass::Position step) {
  for (Index start = first; start < end; start += Pass::kBatch * step) {
    typename Pass::Row rows[Pass::kBatch];
    UNROLL for (int b = 0; b < Pass::kBatch; ++b) {
      if (const Index row = start + b * step; row < end) pass.load(rows[b], row);
    }
    UNROLL for (int b = 0; b < Pass::kBatch; ++b) {
      if (const Index row = start + b * step; row < end) pass.compute(rows[b], row);
    }
  }
}

// The block is [rows][columns], with any threads past those idle, and each thread has the results of its own column.
// The block's results are the `count` from `first` on.
template <int kThreads, typename Index>
struct Down {
  u32 columns;
  u32 rows;
  Index first;
  u32 count;

  // Calls emit(result, total) in one thread for each result.
  template <typename Accumulator, int N, typename Emit>
  DEVICE void merge(const Accumulator (&mine)[N], float* scratch, Emit emit) const {
    Accumulator* const all = reinterpret_cast<Accumulator*>(scratch);
    UNROLL for (int i = 0; i < N; ++i) all[threadIdx.x * N + i] = mine[i];
    __syncthreads();
    UNROLL_BY(1) for (u32 result = threadIdx.x; result < count; result += kThreads) {
      Accumulator total = Accumulator::empty();
      UNROLL_BY(4) for (u32 row = 0; row < rows; ++row) total.merge(all[row * columns * N + result]);
      emit(first + result, total);
    }
    __syncthreads();
  }

  // Shares out the totals of other blocks, which lie `stride` apart.
  template <typename Accumulator, int N>
  DEVICE void gather(Accumulator (&mine)[N], const Accumulator* totals, u32 blocks, Index stride) const {
    const u32 row = threadIdx.x / columns;
    const u32 result = threadIdx.x % columns * N;
    if (row >= rows || result >= count) return;
    UNROLL_BY(1) for (u32 block = row; block < blocks; block += rows) {
      UNROLL for (int i = 0; i < N; ++i) mine[i].merge(totals[block * stride + first + result + i]);
    }
  }
};

// Each `group` consecutive threads, a power of two, share one result.
template <int kThreads, typename Index>
struct Across {
  u32 group;
  Index result;
  bool exists;

  template <typename Accumulator, int N, typename Emit>
  DEVICE void merge(const Accumulator (&mine)[N], float* scratch, Emit emit) const {
    const bool is_first = (threadIdx.x & (group - 1)) == 0;
    Accumulator total = mine[0];
    UNROLL for (int i = 1; i < N; ++i) total.merge(mine[i]);
    UNROLL_BY(1) for (u32 mask = 1; mask < minimum<u32>(group, kLanes); mask *= 2) total.merge(total.of_lane(mask));
    if (group > kLanes) {
      Accumulator* const warps = reinterpret_cast<Accumulator*>(scratch);
      if (threadIdx.x % kLanes == 0) warps[threadIdx.x / kLanes] = total;
      __syncthreads();
      if (is_first) {
        UNROLL_BY(1) for (u32 i = 1; i < group / kLanes; ++i) total.merge(warps[threadIdx.x / kLanes + i]);
      }
      __syncthreads();
    }
    if (is_first && exists) emit(result, total);
  }

  template <typename Accumulator, int N>
  DEVICE void gather(Accumulator (&mine)[N], const Accumulator* totals, u32 blocks, Index stride) const {
    if (!exists) return;
    UNROLL_BY(1) for (u32 block = threadIdx.x & (group - 1); block < blocks; block += group) {
      mine[0].merge(totals[block * stride + result]);
    }
  }
};

// Each counts the blocks of one group that have finished, and wraps to 0 with the last. Kernels run one at a time, so
// all can use the same ones.
__device__ u32 tickets[kTickets];

// Whether all other blocks of the group have been here. If so, this block sees what they wrote.
DEVICE bool is_last(u32 ticket, u32 blocks, float* scratch) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    scratch[0] = atomicInc(&tickets[ticket], blocks - 1) == blocks - 1 ? 1.0f : 0.0f;
    __threadfence();
  }
  __syncthreads();
  const bool result = scratch[0] != 0.0f;
  __syncthreads();
  return result;
}

template <typename Accumulator, int N>
DEVICE Accumulator* totals_in(float*& workspace, const Accumulator (&)[N], u64 count) {
  Accumulator* const totals = reinterpret_cast<Accumulator*>(workspace);
  workspace = reinterpret_cast<float*>(totals + count);
  return totals;
}

// Writes the results of reductions that one block has all of.
template <typename Pass, typename Team>
DEVICE void finish(Pass& pass, const Team& team, float* scratch) {
  pass.each_reduction([&](auto& mine, auto results) {
    team.merge(mine, scratch, [&](auto result, auto total) { results.write(result, total); });
  });
}

// The same, where this block is `part` of those that share the results of `tile`. Each leaves its totals in the
// workspace, and the last of a group merges the group's, so no second kernel is needed. See PassCode::share().
template <typename Pass, typename Team>
DEVICE void finish(Pass& pass, const Team& team, float* scratch, u32 tile, u32 part, float* workspace) {
  using Index = typename Pass::Position;
  const auto& sharing = pass.sizes.sharing;
  const Index stride = sharing.results;
  const u32 fan_in = sharing.fan_in;
  const u64 totals_count = u64{sharing.slots} * stride;
  u32 ticket = tile * sharing.tile_tickets;
  u32 first_slot = 0;
  UNROLL_BY(1) for (u32 parts = sharing.parts;;) {
    float* next = workspace;
    pass.each_reduction([&](auto& mine, auto results) {
      auto* const totals = totals_in(next, mine, totals_count) + (first_slot + part) * stride;
      team.merge(mine, scratch, [&](auto result, auto total) {
        if (parts == 1) {
          results.write(result, total);
        } else {
          totals[result] = total;
        }
      });
    });
    if (parts == 1) return;

    part /= fan_in;
    const u32 blocks = minimum(fan_in, parts - part * fan_in);
    if (!is_last(ticket + part, blocks, scratch)) return;
    pass.clear();
    next = workspace;
    pass.each_reduction([&](auto& mine, auto) {
      team.gather(mine, totals_in(next, mine, totals_count) + (first_slot + part * fan_in) * stride, blocks, stride);
    });
    first_slot += parts;
    parts = (parts + fan_in - 1) / fan_in;
    ticket += parts;
  }
}

// The rest are whole kernels, for a FusedMapping. Neighbouring threads get neighbouring vectors.

template <int kThreads, bool kHasSamples, typename Pass, typename Index = typename Pass::Position>
DEVICE void run_elementwise(Pass& pass, u32 block) {
  const auto& sizes = pass.sizes;
  const Index thread = Index{block} * kThreads + threadIdx.x;
  if (thread >= sizes.threads) return;
  Index column = thread % sizes.columns;
  Index row = thread / sizes.columns;
  if constexpr (kHasSamples) {
    column += row / sizes.sample_rows * sizes.columns.value;
    row = row % sizes.sample_rows;
  }
  pass.enter(column);
  walk(pass, row, sizes.rows, sizes.row_step);
}

// `workspace` is given if blocks share results.
template <int kThreads, bool kIsDown, typename Pass, typename... Workspace>
DEVICE void run_reduction(Pass& pass, u32 block, float* scratch, Workspace... workspace) {
  using Index = typename Pass::Position;
  const auto& sizes = pass.sizes;
  const Index tile = Index{block} % sizes.tiles;
  const Index part = Index{block} / sizes.tiles;
  const Index near = Index{threadIdx.x} % sizes.neighbours;
  const Index far = Index{threadIdx.x} / sizes.neighbours;
  const Index first_column = tile * sizes.block_columns;
  const Index column = first_column + (kIsDown ? near : far);
  const Index row = part * sizes.block_rows + (kIsDown ? far : near);
  pass.clear();
  if (column < sizes.columns && row < sizes.rows) {
    pass.enter(column);
    walk(pass, row, sizes.rows, sizes.row_step);
  }

  const auto finish_with = [&](const auto& team) {
    if constexpr (sizeof...(Workspace) == 0) {
      finish(pass, team, scratch);
    } else {
      finish(pass, team, scratch, tile, part, workspace...);
    }
  };
  if constexpr (kIsDown) {
    const u32 count = minimum(sizes.block_columns, sizes.columns - first_column) * Pass::kWidth;
    finish_with(
        Down<kThreads, Index>{u32(sizes.block_columns), u32(sizes.block_rows), first_column * Pass::kWidth, count});
  } else {
    finish_with(Across<kThreads, Index>{u32(sizes.block_rows), column, column < sizes.columns});
  }
}

// kFusedRows. A block takes a few rows at a time. A warp reduces each, and then all threads run the second pass over
// those rows, which they find in the cache. The first pass has the domain's rows as its columns.
template <int kThreads, typename First, typename Second, typename... Workspace>
DEVICE void run_rows(First& first, Second& second, float* scratch, Workspace... workspace) {
  using Index = typename Second::Position;
  constexpr u32 kRows = kThreads / kLanes;
  const auto& sizes = second.sizes;
  const u32 columns = sizes.columns.value;
  const Down<kThreads, Index> team{columns, u32(sizes.block_rows), 0, columns * Second::kWidth};
  const Index row = Index{threadIdx.x} / sizes.columns;
  second.clear();
  second.enter(Index{threadIdx.x} % sizes.columns);

  UNROLL_BY(1) for (Index start = Index{blockIdx.x} * kRows; start < sizes.rows; start += gridDim.x * kRows) {
    const Index reduced = start + threadIdx.x / kLanes;
    first.clear();
    if (reduced < sizes.rows) {
      first.enter(reduced);
      walk(first, threadIdx.x % kLanes, first.sizes.rows, kLanes);
    }
    finish(first, Across<kThreads, Index>{kLanes, reduced, reduced < sizes.rows}, scratch);
    __syncthreads();
    if (row < team.rows) walk(second, start + row, minimum<Index>(start + kRows, sizes.rows), team.rows);
  }
  if constexpr (sizeof...(Workspace) > 0) finish(second, team, scratch, 0, blockIdx.x, workspace...);
}

}  // namespace fused
