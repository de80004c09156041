#include "worker/plan/footprint.h"

#include <algorithm>

#include "engine/backends/gpu/stream_exchange.h"
#include "engine/backends/gpu/transfers.h"
#include "engine/collectives/gloo.h"

namespace traind {
namespace {

// What grows with a job, beside its tensors and data. docs/memory.md says how these were measured.
constexpr int64_t kBytesPerCore = 512 << 10;
constexpr int64_t kBytesPerKernel = 12 << 10;
constexpr int64_t kBytesPerNode = 1280;  // While a graph is planned. No kernels are loaded then.
constexpr int64_t kBytesPerClass = 512;

// What a GPU's runtime, compiler and libraries add on the host.
constexpr int64_t kGpuRuntimeHostBytes = int64_t{2} << 30;

int64_t host_reserve_bytes(const Demand& demand, const StateTable& table, int cores) {
  int64_t largest_tensor = 0;  // Checkpoints pass through host memory a tensor at a time.
  int64_t constants = 0;       // Their tables keep copies, and they are folded in double precision.
  for (const StateSpec& spec : table.specs()) {
    if (spec.role == StateRole::kConstant) constants += 4 * spec.shape.count() * size_of(DType::kF32);
    largest_tensor = std::max(largest_tensor, spec.shape.count() * size_of(DType::kF32));
  }
  const int64_t programs = std::max(demand.kernels * kBytesPerKernel, demand.graph_nodes * kBytesPerNode);
  return kProcessBytes + cores * kBytesPerCore + programs + demand.classes * kBytesPerClass + largest_tensor +
         constants + (demand.ranks > 1 ? gloo_bytes(demand.ranks) : 0);
}

}  // namespace

void Demand::add(const ProgramPlan& program) {
  arena_bytes = std::max(arena_bytes, program.arena_bytes);
  live_bytes = std::max(live_bytes, program.peak_live_bytes());
  data_bytes += program.staging_bytes;
  kernels += std::ssize(program.program.launches);
  all_kernels += std::ssize(program.program.launches);
}

v1::PhasePlan footprint(const Demand& demand, const StateTable& table, const Machine& machine) {
  v1::PhasePlan plan;
  plan.set_state_bytes(table.bytes());
  plan.set_arena_bytes(demand.arena_bytes);
  plan.set_live_bytes(demand.live_bytes);
  plan.set_data_bytes(demand.data_bytes);
  const int64_t host_reserve = host_reserve_bytes(demand, table, machine.cores);
  if (machine.gpu) {
    plan.set_reserve_bytes(machine.gpu_reserve.total(demand.all_kernels, demand.ranks));
    plan.set_host_bytes(demand.data_bytes + host_reserve + kGpuRuntimeHostBytes + gpu::kTransferBytes +
                        (demand.ranks > 1 ? gpu::kRelayBytes : 0));
  } else {
    plan.set_reserve_bytes(host_reserve);
  }
  plan.set_peak_bytes(plan.state_bytes() + plan.arena_bytes() + plan.reserve_bytes() +
                      (machine.gpu ? 0 : plan.data_bytes()));
  return plan;
}

}  // namespace traind
