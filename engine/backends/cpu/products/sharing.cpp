#include "engine/backends/cpu/products/sharing.h"

namespace traind::cpu {

void cut_for_threads(Blocks& rows, Blocks& columns, int64_t shares) {
  const auto is_uneven = [&](int64_t blocks) {
    return 8 * round_up(blocks * shares, thread_count()) > 9 * blocks * shares;
  };
  while (is_uneven(rows.count * columns.count)) {
    const bool rows_can = rows.count < rows.units();
    const bool columns_can = columns.count < columns.units();
    if (!rows_can && !columns_can) return;
    ++(rows_can && (!columns_can || rows.largest() >= columns.largest()) ? rows : columns).count;
  }
}

int64_t Workspace::bytes() const {
  return (threads * scratch_floats + (shares - 1) * result_floats) * size_of(DType::kF32);
}

float* Workspace::result(const Addresses& addresses, int64_t share) const {
  if (share == 0) return addresses.output(0);
  return reinterpret_cast<float*>(addresses.workspace) + threads * scratch_floats + (share - 1) * result_floats;
}

void Workspace::sum_results(const Addresses& addresses) const {
  if (shares == 1) return;
  constexpr int64_t kBlock = 4096;
  cpu::for_each_task(ceil_div(result_floats, kBlock), [&](int64_t task, int /*thread*/) {
    const int64_t end = std::min((task + 1) * kBlock, result_floats);
    float* total = addresses.output(0);
    for (int64_t share = 1; share < shares; ++share) {
      const float* part = result(addresses, share);
      for (int64_t i = task * kBlock; i < end; ++i) total[i] += part[i];
    }
  });
}

}  // namespace traind::cpu
