#include "worker/plan/advice.h"

#include "base/error.h"
#include "engine/memory/lifetimes.h"

namespace traind {
namespace {

constexpr int64_t kLargestBatch = 1 << 16;
constexpr size_t kTensorsListed = 8;

Phase with_share(Phase phase, int64_t share, int64_t micro_batch) {
  phase.train.options.batch = share;
  phase.train_step.batch = phase.train_step.batch.with_batch_size(micro_batch);
  if (phase.validation) {
    phase.validation_step.batch = phase.validation_step.batch.with_batch_size(micro_batch);
    phase.validation->options.batch = micro_batch;
    if (phase.validation->windows) phase.validation->windows->batch = micro_batch;
  }
  return phase;
}

}  // namespace

BatchFinder::BatchFinder(const Recipe& recipe, const Phase& phase, const Machine& machine, const StateTable& table,
                         const Demand& before, const v1::PhasePlan& plan)
    : recipe_(recipe), phase_(phase), machine_(machine), table_(table), before_(before), plan_(plan) {}

int64_t BatchFinder::largest_batch(int64_t budget) const {
  const auto resize = [&](int64_t samples) { return with_share(phase_, samples, samples); };
  return search(budget, kLargestBatch, resize) * phase_.train_step.ranks;
}

int64_t BatchFinder::largest_micro_batch(int64_t budget) const {
  return search(budget, phase_.share() - 1,
                [&](int64_t samples) { return with_share(phase_, phase_.share(), samples); });
}

// Bytes are nearly a straight line in the samples, so each try is where the line through the last two meets the budget.
template <typename Resize>
int64_t BatchFinder::search(int64_t budget, int64_t most, Resize resize) const {
  struct Point {
    int64_t samples;
    int64_t bytes;
  };
  Point older{0, plan_.state_bytes() + plan_.reserve_bytes()};
  Point newer{phase_.micro_batch(), plan_.min_bytes()};
  const Phase same = resize(newer.samples);
  const bool is_known = same.batch() == phase_.batch() && newer.samples <= most;
  int64_t fits = is_known && newer.bytes <= budget ? newer.samples : 0;
  int64_t fails = is_known && newer.bytes > budget ? newer.samples : most + 1;
  if (older.bytes >= budget) return 0;

  for (int tries = 0; fits + 1 < fails && (tries < 4 || fits == 0); ++tries) {
    const double slope = static_cast<double>(newer.bytes - older.bytes) / (newer.samples - older.samples);
    // Aiming a little low spares a second try where the line is nearly right.
    const double meets = slope > 0 ? (newer.samples + (budget - newer.bytes) / slope) * 0.995 : fits;
    if (fits > 0 && meets < std::max(fits * 1.02, fits + 0.5)) break;
    const int64_t highest = tries < 4 ? fails - 1 : std::max<int64_t>(fails / 2, 1);
    const auto samples = static_cast<int64_t>(std::clamp<double>(meets, fits + 1, highest));
    const std::optional<int64_t> bytes = least_bytes(resize(samples));
    (bytes && *bytes <= budget ? fits : fails) = samples;
    if (bytes && samples != newer.samples) older = std::exchange(newer, {samples, *bytes});
  }
  return fits;
}

// Empty if the model cannot take such a batch at all.
std::optional<int64_t> BatchFinder::least_bytes(const Phase& resized) const {
  try {
    StateTable table = table_;
    PhasePlanner planner(recipe_, resized, *machine_.target, table);
    Demand demand = planner.demand(before_);
    demand.arena_bytes = std::max(planner.least_arena_bytes(), before_.arena_bytes);
    return footprint(demand, table, machine_).peak_bytes();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInvalidArgument) throw;
    return std::nullopt;
  }
}

std::string suggest_batches(const BatchFinder& finder, int64_t budget) {
  const int64_t batch = finder.largest_batch(budget);
  if (batch == 0) return "no batch would fit, so it takes a smaller size or model, or more memory";
  const int64_t micro_batch = finder.largest_micro_batch(budget);
  return fmt::format("batch {} would fit{}", batch,
                     micro_batch > 0 ? fmt::format(", and so would micro_batch {}", micro_batch) : "");
}

void list_largest_tensors(const ProgramPlan& program, v1::PhasePlan& plan) {
  const std::vector<Lifetime> lifetimes = find_lifetimes(program.program);
  const std::vector<Buffer>& buffers = program.program.buffers;
  const int peak = static_cast<int>(std::ranges::max_element(program.live_bytes) - program.live_bytes.begin());
  std::vector<size_t> alive;
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    if (lifetimes[buffer].overlaps({peak, peak + 1})) alive.push_back(buffer);
  }
  std::ranges::stable_sort(alive, std::greater{}, [&](size_t buffer) { return buffers[buffer].bytes; });
  alive.resize(std::min(alive.size(), kTensorsListed));
  for (const size_t buffer : alive) {
    const Launch& first = program.program.launches[lifetimes[buffer].begin];
    const bool is_port = buffers[buffer].kind != BufferKind::kTemporary;
    const bool is_workspace = first.workspace == static_cast<BufferId>(buffer);
    v1::PlannedTensor& tensor = *plan.add_largest_tensors();
    tensor.set_layer(buffers[buffer].name);
    tensor.set_bytes(buffers[buffer].bytes);
    tensor.set_op(is_port ? "batch" : is_workspace ? "workspace" : std::string(first.op->name));
  }
}

void list_tradeoffs(ProgramPlanner& program, v1::PhasePlan& plan) {
  const auto add = [&](int64_t peak_bytes, double recompute_fraction) {
    v1::Tradeoff& tradeoff = *plan.add_tradeoffs();
    tradeoff.set_peak_bytes(std::max(peak_bytes, plan.min_bytes()));
    tradeoff.set_recompute_fraction(recompute_fraction);
  };
  const int64_t other_bytes = plan.peak_bytes() - plan.arena_bytes();
  add(other_bytes + program.fastest().arena_bytes, 0);
  for (const recompute::Choice& choice : program.descent()) {
    const int64_t bytes = other_bytes + choice.peak_bytes;
    // Points that lie close together would say nothing.
    if (choice.extra_cost > 0 && bytes > plan.min_bytes() * 1.05 &&
        bytes < plan.tradeoffs().rbegin()->peak_bytes() * 0.95) {
      add(bytes, choice.extra_cost);
    }
  }
  if (plan.tradeoffs().rbegin()->peak_bytes() > plan.min_bytes()) {
    add(plan.min_bytes(), program.smallest().recompute_fraction);
  }
}

}  // namespace traind
