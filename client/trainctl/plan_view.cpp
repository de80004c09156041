#include <fmt/format.h>

#include "base/text.h"
#include "client/trainctl/terminal.h"
#include "client/trainctl/views.h"

namespace traind::trainctl {
namespace {

using std::to_string;

std::string format_percent(double fraction) { return fmt::format("{:.1f}%", 100 * fraction); }

std::string format_estimate(double seconds) {
  if (seconds <= 0) return "-";
  if (seconds < 0.9995) return fmt::format("{:.3g} ms", seconds * 1e3);
  return seconds < 60 ? fmt::format("{:.3g} s", seconds) : format_duration(seconds);
}

std::string job_time_of(const v1::Plan& plan) {
  const bool has_ranks = plan.spec().devices() > 1 || plan.spec().nodes() > 1;
  return fmt::format("{}, by a roofline of the card's published peaks, if {}",
                     format_estimate(plan.estimated_seconds()),
                     has_ranks ? "data and the all-reduce keep up" : "data keeps up");
}

std::string summary_of(const v1::Plan& plan) {
  Table table;
  table.add_field("model", fmt::format("{}, {} parameters", printable(model_name(plan.spec())), plan.parameters()));
  table.add_field("device", plan.device() + (plan.gpu_model().empty() ? "" : ", " + plan.gpu_model()));
  table.add_field("precision", plan.spec().precision());
  table.add_field("steps", plan.phases(0).steps() > 0
                               ? to_string(plan.total_steps())
                               : fmt::format("as many as fit into {} s", plan.spec().max_seconds()));
  if (plan.estimated_seconds() > 0) table.add_field("estimated time", job_time_of(plan));
  if (plan.budget_bytes() > 0) table.add_field("budget", format_bytes(plan.budget_bytes()));
  table.add_field("peak memory", format_bytes(plan.peak_bytes()));
  table.add_field("least memory", format_bytes(plan.min_bytes()));
  if (plan.host_bytes() > 0) table.add_field("host memory", format_bytes(plan.host_bytes()));
  for (const std::string& warning : plan.warnings()) table.add_field("warning", warning);
  return table.to_string();
}

std::string choices_of(const v1::Plan& plan) {
  std::string text = "Chosen from the data; the job file can set each:\n";
  for (const v1::Choice& choice : plan.choices()) {
    text += fmt::format("  {}: {}\n      {}\n", choice.field(), choice.value(), choice.reason());
  }
  return text;
}

std::string phases_of(const v1::Plan& plan) {
  Table table;
  table.add({"PHASE", "EPOCHS", "STEPS", "SAMPLES", "SHAPE", "BATCH", "PEAK", "STATE", "ARENA", "DATA", "RESERVE",
             "GFLOP/STEP", "RECOMPUTED"});
  int number = 0;
  for (const v1::PhasePlan& phase : plan.phases()) {
    const bool is_sliced = phase.micro_batch() > 0 && phase.micro_batch() < phase.batch();
    const auto length = [&](int64_t count) { return phase.steps() > 0 ? to_string(count) : "-"; };
    table.add({to_string(++number), length(phase.epochs()), length(phase.steps()),
               fmt::format("{}+{}", phase.train_samples(), phase.validation_samples()),
               phase.shape().empty() ? "-" : fmt::format("{}", fmt::join(phase.shape(), "x")),
               to_string(phase.batch()) + (is_sliced ? fmt::format(" by {}", phase.micro_batch()) : ""),
               format_bytes(phase.peak_bytes()), format_bytes(phase.state_bytes()), format_bytes(phase.arena_bytes()),
               format_bytes(phase.data_bytes()), format_bytes(phase.reserve_bytes()),
               fmt::format("{:.2f}", phase.step_flops() / 1e9), format_percent(phase.recompute_fraction())});
  }
  return table.to_string();
}

// A phase has a second row if the tuner's choices would change its counts.
std::string step_costs_of(const v1::Plan& plan) {
  Table table;
  table.add({"PHASE", "TUNER PICKS", "KERNELS/STEP", "GB/STEP", "EST. STEP", "EST. SAMPLES/S", "EST. VALIDATION"});
  int number = 0;
  for (const v1::PhasePlan& phase : plan.phases()) {
    const auto add = [&](std::string label, std::string winner, const auto& cost, std::string validation) {
      const double seconds = cost.estimated_step_seconds();
      table.add({std::move(label), std::move(winner), to_string(cost.kernels()),
                 fmt::format("{:.2f}", static_cast<double>(cost.moved_bytes()) / 1e9), format_estimate(seconds),
                 seconds > 0 ? fmt::format("{:.1f}", phase.batch() / seconds) : "-", std::move(validation)});
    };
    const v1::StepCost& other = phase.if_libraries_win();
    const bool differs = other.kernels() != phase.kernels() || other.moved_bytes() != phase.moved_bytes();
    add(to_string(++number), differs ? "fused" : "any", phase, format_estimate(phase.estimated_validation_seconds()));
    if (differs) add("", "libraries", other, "");
  }
  return table.to_string();
}

std::string details_of(const v1::PhasePlan& phase, int number) {
  std::string text = fmt::format(
      "Phase {}: {}\n", number,
      phase.max_batch() > 0 ? fmt::format("the largest batch that fits is {}", phase.max_batch()) : "no batch fits");
  Table tensors;
  tensors.add({"", "LARGEST AT THE PEAK", "OP", "SIZE"});
  for (const v1::PlannedTensor& tensor : phase.largest_tensors()) {
    tensors.add({"", tensor.layer().empty() ? "-" : tensor.layer(), tensor.op(), format_bytes(tensor.bytes())});
  }
  if (!phase.largest_tensors().empty()) text += tensors.to_string();
  Table budgets;
  budgets.add({"", "BUDGET", "RECOMPUTED"});
  for (const v1::Tradeoff& point : phase.tradeoffs()) {
    // Rounded up, so that the figure will do as a memory.budget.
    const int64_t mebibytes = (point.peak_bytes() + (1 << 20) - 1) >> 20;
    budgets.add({"", fmt::format("{} MiB", mebibytes), format_percent(point.recompute_fraction())});
  }
  if (!phase.tradeoffs().empty()) text += '\n' + budgets.to_string();
  return text;
}

}  // namespace

std::string describe(const v1::Plan& plan) {
  std::string text = summary_of(plan) + '\n';
  if (!plan.choices().empty()) text += choices_of(plan) + '\n';
  text += phases_of(plan);
  if (plan.phases(0).has_if_libraries_win()) text += '\n' + step_costs_of(plan);
  for (int index = 0; index < plan.phases_size(); ++index) {
    if (!plan.phases(index).largest_tensors().empty()) text += '\n' + details_of(plan.phases(index), index + 1);
  }
  return text;
}

}  // namespace traind::trainctl
