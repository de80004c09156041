#include "engine/backends/cpu/products/sharing.h"

namespace traind::cpu {

Sharing Sharing::of(int64_t multiplications, int64_t wanted_shares, int64_t most_groups) {
  constexpr int64_t kLeastForThread = 1 << 15;  // Less than this is done before another thread would have started.
  const int64_t threads = std::clamp<int64_t>(multiplications / kLeastForThread, 1, thread_count());
  int64_t shares = 1;
  for (int64_t more = 2; more <= threads; ++more) {
    if (threads % more == 0 && (more <= wanted_shares || threads / shares > most_groups)) shares = more;
  }
  return {shares, threads / shares};
}

void cut_for_groups(Blocks& rows, Blocks& columns, int64_t groups) {
  const auto is_uneven = [&](int64_t blocks) { return 8 * round_up(blocks, groups) > 9 * blocks; };
  while (is_uneven(rows.count * columns.count)) {
    const bool rows_can = rows.count < rows.units();
    const bool columns_can = columns.count < columns.units();
    if (!rows_can && !columns_can) return;
    ++(rows_can && (!columns_can || rows.largest() >= columns.largest()) ? rows : columns).count;
  }
}

int64_t Workspace::bytes() const {
  return (sharing.threads() * scratch_floats + (sharing.shares - 1) * result_floats) * size_of(DType::kF32);
}

float* Workspace::result(const Addresses& addresses, int64_t share) const {
  if (share == 0) return addresses.output(0);
  return reinterpret_cast<float*>(addresses.workspace) + sharing.threads() * scratch_floats +
         (share - 1) * result_floats;
}

void Workspace::sum_results(const Addresses& addresses) const {
  if (sharing.shares == 1) return;
  constexpr int64_t kBlock = 4096;
  for_each_task(ceil_div(result_floats, kBlock), [&](int64_t task, int /*thread*/) {
    const int64_t end = std::min((task + 1) * kBlock, result_floats);
    float* total = addresses.output(0);
    for (int64_t share = 1; share < sharing.shares; ++share) {
      const float* part = result(addresses, share);
      for (int64_t i = task * kBlock; i < end; ++i) total[i] += part[i];
    }
  });
}

}  // namespace traind::cpu
