#include "worker/plan/plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/error.h"
#include "base/text.h"
#include "worker/plan/arena_map.h"

namespace traind {
namespace {

using namespace plot;

constexpr double kWidth = 1080;
constexpr double kMargin = 12;
constexpr Frame kMap{.x = 84, .y = 56 + kArenaMapAbove, .width = kWidth - 84 - kMargin, .height = 340};
constexpr int kPhasesListed = 8;

std::string title_of(const v1::ModelSpec& model, const v1::Plan& plan) {
  const std::string name = model.has_onnx() ? std::filesystem::path(model.onnx()).filename().string() : model.name();
  return fmt::format("{:.50}: {} planned{}", name, format_bytes(plan.peak_bytes()),
                     plan.estimate() ? fmt::format(" on {}, as an estimate", plan.gpu_model()) : "");
}

std::string work_of(const v1::PhasePlan& phase) {
  const std::string size = phase.shape().empty() ? "" : fmt::format("size {}, ", fmt::join(phase.shape(), "×"));
  return fmt::format("{}batch {}{}", size, phase.batch(),
                     phase.micro_batch() < phase.batch() ? fmt::format(" by {}", phase.micro_batch()) : "");
}

std::string subtitle_of(const v1::Plan& plan, int index, bool trains) {
  const v1::PhasePlan& phase = plan.phases(index);
  std::string text = fmt::format("One {}step{} ({}), in an arena of {}", trains ? "" : "validation ",
                                 plan.phases_size() > 1 ? fmt::format(" of phase {}", index + 1) : "", work_of(phase),
                                 format_bytes(phase.arena_bytes()));
  if (phase.recompute_fraction() > 0) {
    text += fmt::format(". It repeats {:.1f}% of its work to fit", 100 * phase.recompute_fraction());
  }
  return text + ".";
}

struct Share {
  std::string_view name;
  int64_t bytes;
  std::string_view colour;
};

std::array<Share, 4> shares_of(const v1::PhasePlan& phase) {
  const int64_t data = phase.peak_bytes() - phase.arena_bytes() - phase.state_bytes() - phase.reserve_bytes();
  return {{{"arena", phase.arena_bytes(), "#6f9bee"},
           {"weights and optimiser", phase.state_bytes(), "#45bdae"},
           {"data", data, "#ecc04a"},
           {"runtime", phase.reserve_bytes(), "#c5cad3"}}};
}

void draw_shares(const v1::PhasePlan& phase, Frame part, double bytes_per_pixel, Svg& svg) {
  for (const auto& [name, bytes, colour] : shares_of(phase)) {
    part = {part.right(), part.y, bytes / bytes_per_pixel, part.height};
    const std::string text = fmt::format("{} {}", name, format_bytes(bytes));
    svg.rectangle(part, fill(colour), text);
    svg.label(part, text_width(text, 10) + 2 < part.width ? text : name);
  }
  svg.text(part.right() + 6, part.bottom() - 5, format_bytes(phase.peak_bytes()), kInk);
}

// A bar for each of the phases around the one at `chosen`, from `y` down. Returns where they end.
double draw_phases(const v1::Plan& plan, int chosen, double y, Svg& svg) {
  constexpr double kLeft = 300;
  constexpr double kRow = 24;
  // A budget far above the plan, such as all of a device, would leave the bars no room.
  const bool shows_budget = plan.budget_bytes() <= 2 * plan.peak_bytes();
  const double bytes_per_pixel =
      std::max(plan.peak_bytes(), shows_budget ? plan.budget_bytes() : 0) / (kWidth - kLeft - 84);
  const int count = std::min(plan.phases_size(), kPhasesListed);
  const int first = std::clamp(chosen - count / 2, 0, plan.phases_size() - count);

  svg.text(
      kMargin, y,
      count < plan.phases_size() ? fmt::format("{} of {} phases", count, plan.phases_size()) : "All that the job holds",
      fmt::format(R"({} font-weight="600")", kInk), Anchor::kStart, 13);
  if (shows_budget) {
    const double x = kLeft + plan.budget_bytes() / bytes_per_pixel;
    svg.path(fmt::format("M{:.1f} {}v{}", x + 1, y - 10, 17), kTrace);
    svg.text(x - 4, y, fmt::format("budget {}", format_bytes(plan.budget_bytes())), kDim, Anchor::kEnd);
  }
  y += 10;
  for (int index = first; index < first + count; ++index, y += kRow) {
    svg.text(kMargin, y + 13, fmt::format("phase {}: {}", index + 1, work_of(plan.phases(index))),
             index == chosen ? kInk : kDim);
    if (shows_budget) svg.rectangle({kLeft, y, plan.budget_bytes() / bytes_per_pixel, 18}, kWell);
    draw_shares(plan.phases(index), {kLeft, y, 0, 18}, bytes_per_pixel, svg);
  }
  for (double x = kLeft; const Share& share : shares_of(plan.phases(chosen))) {
    svg.rectangle({x, y + 3, 10, 10}, fill(share.colour));
    svg.text(x + 15, y + 12, share.name, kDim);
    x += text_width(share.name) + 30;
  }
  return y + kRow;
}

}  // namespace

std::string draw_plan(const Recipe& recipe, const v1::Plan& plan, int phase, const Machine& machine,
                      StateTable& table) {
  const auto& phases = plan.phases();
  if (phase < 0 || phase > phases.size()) {
    refuse("there is no phase {} to draw: the job has {}, counted from 1", phase, phases.size());
  }
  const int index =
      phase > 0 ? phase - 1 : std::ranges::max_element(phases, {}, &v1::PhasePlan::peak_bytes) - phases.begin();
  const PhasePrograms programs = plan_programs(recipe, plan, index, machine, table);
  const bool trains = !programs.training.empty();

  Svg svg;
  const std::string title = title_of(recipe.spec.model(), plan);
  svg.text(kMargin, 24, title, fmt::format(R"({} font-weight="600")", kInk), Anchor::kStart, 16);
  double y = 56;
  if (trains || programs.evaluation) {
    svg.text(kMargin, 44, subtitle_of(plan, index, trains), kDim, Anchor::kStart, 13);
    draw_arena_map(trains ? programs.training.front() : *programs.evaluation, phases[index].arena_bytes(), kMap, svg);
    y = kMap.bottom() + kArenaMapBelow + 20;
  }
  return svg.document(kWidth, draw_phases(plan, index, y, svg) + 6, title);
}

}  // namespace traind
