#include "worker/inference/saved_model.h"

#include "base/text.h"
#include "worker/artifacts/manifest.h"
#include "worker/checkpoint/head.h"
#include "worker/config/data_defaults.h"
#include "worker/config/job_model.h"
#include "worker/config/loss_defaults.h"
#include "worker/config/step_config.h"
#include "worker/plan/footprint.h"

namespace traind {
namespace {

// A checkpoint at the end of a phase belongs to that phase.
int phase_after(const v1::JobSpec& spec, double epochs) {
  int index = 0;
  while (index + 1 < spec.phases_size() && (epochs -= spec.phases(index).epochs()) > 0) ++index;
  return index;
}

std::shared_ptr<const Model> model_of(v1::JobSpec& spec, const internal::Query& query) {
  Warnings none;
  return open_model(spec, locations_of(query), none);
}

int64_t room_for(const internal::Query& query) {
  const int64_t free = query.device().capacity_bytes() - query.device().reserved_bytes();
  const v1::MemorySpec& memory = query.spec().memory();
  return memory.has_budget() && memory.budget() != "min" ? std::min(free, parse_bytes(memory.budget())) : free;
}

}  // namespace

SavedModel::SavedModel(const internal::Query& query, int cores, Reporter& reporter)
    : spec_(spec_on_device(query)),
      model_(model_of(spec_, query)),
      manifest_(read_manifest(query.checkpoint_folder())),
      weights_(open_checkpoint_weights("the checkpoint", query.checkpoint_folder())),
      machine_(machine_of(query.device(), cores, query.folders())),
      room_(room_for(query)),
      phase_(spec_, *model_, phase_after(spec_, manifest_.cursor().epochs())),
      device_(query, reporter) {}

bool SavedModel::knows_preprocessing() const {
  if (weights_->trained_on_arrays || (phase_.format.holds_inputs() && manifest_.cursor().step() > 0)) return false;
  const internal::Preprocessing& recorded = manifest_.preprocessing();
  return !phase_.format.reads_files() || !recorded.interpolation().empty() || !recorded.mean().empty();
}

PhaseSettings SavedModel::photo_phase() const {
  const FormatDef photos{.preparation = phase_.task.has_boxes() ? Preparation::kLetterbox : Preparation::kDecode};
  PhaseSettings phase = phase_;
  phase.data.Clear();
  if (knows_preprocessing()) {
    phase.data =
        merged_data(usual_data(spec_, photos, *model_, {}), inherited_data(spec_, photos, manifest_.preprocessing()));
  }
  return phase;
}

void SavedModel::load(int64_t most_samples, const Describe& describe, const Bind& bind) {
  StateTable table;
  ProgramPlan program;
  v1::PhasePlan plan;
  TargetScale scale;
  const int64_t least = std::max<int64_t>(model_->fixed.batch, 1);
  int64_t& batch = phase_.inference_batch;
  for (batch = std::clamp(most_samples, least, batch);; batch /= 2) {
    const Work work = describe(table);
    scale = work.applied_scale;
    const PlanOptions options{.precision = step_config(phase_).precision};
    program = make_plan(work.graph, *machine_.target, options);
    Demand demand{.data_bytes = work.data_bytes + model_->host_bytes + output_list_bytes(spec_),
                  .classes = std::ssize(output_names())};
    demand.graph_nodes = 2 * int64_t{work.graph.node_count()};  // It is kept while a copy is planned.
    demand.add(program);
    if (work.short_graph) {
      demand.graph_nodes += work.short_graph->node_count();
      demand.add(short_program_.emplace(make_plan(*work.short_graph, *machine_.target, options)));
    }
    plan = footprint(demand, table, machine_);
    if (plan.peak_bytes() <= room_ || batch == least || work.keeps_batch) break;
  }
  device_.enter(plan, table, [&](State& state, Arena& arena) {
    for (const StateSpec& spec : table.specs()) {
      if (spec.role == StateRole::kConstant) continue;
      std::vector<float> values = weights_->reader.read(spec.name, spec.stored_shape());
      if (scale && spec.name.starts_with(model_->head + ".")) {
        unfold_scale(values, spec.name.ends_with(".bias"), scale, nullptr);
      }
      state.write(spec.name, values);
    }
    bind(program, state, arena);
  });
  short_program_.reset();
}

}  // namespace traind
