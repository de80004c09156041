#include "worker/errands/saved_model.h"

#include "base/text.h"
#include "worker/checkpoint.h"
#include "worker/footprint.h"
#include "worker/spec/job_model.h"
#include "worker/spec/task.h"

namespace traind {
namespace {

// A checkpoint at the end of a phase belongs to that phase.
int phase_after(const v1::JobSpec& spec, double epochs) {
  int index = 0;
  while (index + 1 < spec.phases_size() && (epochs -= spec.phases(index).epochs()) > 0) ++index;
  return index;
}

std::shared_ptr<const Model> model_of(v1::JobSpec& spec, const internal::Errand& errand) {
  Warnings none;
  return open_model(spec, sources_of(errand), none);
}

int64_t room_for(const internal::Errand& errand) {
  const int64_t free = errand.device().capacity_bytes() - errand.device().reserved_bytes();
  const v1::MemorySpec& memory = errand.spec().memory();
  return memory.has_budget() && memory.budget() != "min" ? std::min(free, parse_bytes(memory.budget())) : free;
}

}  // namespace

SavedModel::SavedModel(const internal::Errand& errand, int cores, Reporter& reporter)
    : spec_(spec_on_device(errand)),
      model_(model_of(spec_, errand)),
      manifest_(read_manifest(errand.checkpoint_folder())),
      weights_(open_checkpoint_weights("the checkpoint", errand.checkpoint_folder())),
      machine_(machine_of(errand.device(), cores, errand.folders())),
      room_(room_for(errand)),
      phase_(spec_, *model_, phase_after(spec_, manifest_.cursor().epochs())),
      device_(errand, reporter) {}

bool SavedModel::knows_preprocessing() const {
  const std::string& format = spec_.data().format();
  if (weights_->trained_on_arrays || (format == "npy" && manifest_.cursor().step() > 0)) return false;
  const internal::Preprocessing& recorded = manifest_.preprocessing();
  return format == "synthetic" || !recorded.interpolation().empty() || !recorded.mean().empty();
}

void SavedModel::load(int64_t most_samples, const Describe& describe, const Bind& bind) {
  StateTable table;
  ProgramPlan program;
  v1::PhasePlan plan;
  const int64_t least = std::max<int64_t>(model_->fixed.batch, 1);
  for (phase_.micro_batch = std::clamp<int64_t>(most_samples, least, phase_.micro_batch);; phase_.micro_batch /= 2) {
    const Work work = describe(table);
    program = make_plan(work.graph, *machine_.target, {.precision = task_of(phase_).precision});
    Demand demand{.data_bytes = work.data_bytes + model_->host_bytes, .classes = std::ssize(output_names())};
    demand.graph_nodes = 2 * int64_t{work.graph.node_count()};  // It is kept while a copy is planned.
    demand.add(program);
    plan = footprint(demand, table, machine_);
    if (plan.peak_bytes() <= room_ || phase_.micro_batch == least) break;
  }
  device_.enter(plan, table, [&](State& state, Arena& arena) {
    for (const StateSpec& spec : table.specs()) {
      if (spec.role == StateRole::kConstant) continue;
      state.write(spec.name, weights_->reader.read(spec.name, spec.stored_shape()));
    }
    bind(program, state, arena);
  });
}

}  // namespace traind
