#include "worker/plan/arena_map.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/text.h"
#include "engine/memory/lifetimes.h"

namespace traind::plot {
namespace {

constexpr size_t kMaxBuffers = 2500;
constexpr double kThinnest = 0.1;

struct Shades {
  std::string_view forward;
  std::string_view backward;
};
constexpr std::array<Shades, 8> kShades{{{"#6f9bee", "#b9cff8"},
                                         {"#45bdae", "#a9e2da"},
                                         {"#9cc558", "#d2e6b0"},
                                         {"#ecc04a", "#f7e3aa"},
                                         {"#f29a57", "#f9d0b0"},
                                         {"#e983ab", "#f6c5d8"},
                                         {"#ab8ef0", "#d8cbf9"},
                                         {"#5cbde6", "#b3e0f4"}}};
constexpr std::string_view kWorkspaceColour = "#c5cad3";
constexpr std::string_view kBatchColour = "#8f99a9";

// "layer1.0.conv1" has "layer1" at depth 1, and "layer1.0" at depth 2.
std::string_view prefix_of(std::string_view layer, int depth) {
  size_t end = 0;
  while (depth-- > 0 && end != std::string_view::npos) end = layer.find_first_of("./", end + 1);
  return layer.substr(0, end);
}

// The parts of a model that get a colour each: its top modules, or the children of one that is most of it.
class Sections {
 public:
  explicit Sections(const Program& program) {
    std::map<std::string_view, size_t> launches;
    for (const Launch& launch : program.launches) {
      const std::string_view top = prefix_of(launch.label, 1);
      if (++launches[top] > program.launches.size() * 0.6) body_ = top;
    }
    for (const Launch& launch : program.launches) order_.try_emplace(name_of(launch.label), order_.size());
  }

  std::string_view name_of(std::string_view layer) const {
    return prefix_of(layer, prefix_of(layer, 1) == body_ ? 2 : 1);
  }

  const Shades& shades_of(std::string_view layer) const {
    const auto found = order_.find(name_of(layer));
    return kShades[found == order_.end() ? 0 : found->second % kShades.size()];
  }

 private:
  std::string_view body_;
  std::map<std::string_view, size_t> order_;
};

// Where the backward pass begins. Ordering may move a few of the loss's launches far from the rest.
int turning_point(const Program& program) {
  std::vector<int> loss;
  for (int index = 0; index < std::ssize(program.launches); ++index) {
    if (program.launches[index].label == "loss") loss.push_back(index);
  }
  return loss.empty() ? static_cast<int>(program.launches.size()) : loss[loss.size() / 2];
}

class ArenaMap {
 public:
  ArenaMap(const ProgramPlan& plan, int64_t arena_bytes, const Frame& box, Svg& svg)
      : plan_(plan), arena_bytes_(arena_bytes), box_(box), svg_(svg) {}

  void draw() {
    svg_.rectangle(box_, kWell);
    draw_addresses();
    draw_buffers();
    draw_live_bytes();
    draw_sections();
    draw_legend();
  }

 private:
  double x_of(double launch) const { return box_.x + box_.width * launch / launches_.size(); }
  double y_of(int64_t address) const { return box_.bottom() - box_.height * address / arena_bytes_; }

  Frame box_of(BufferId buffer) const {
    const auto [begin, end] = lifetimes_[buffer];
    const double top = y_of(plan_.offsets[buffer] + buffers_[buffer].bytes);
    return {x_of(begin), top, x_of(end) - x_of(begin), y_of(plan_.offsets[buffer]) - top};
  }

  // Those with the most area, if there are too many.
  std::vector<BufferId> visible_buffers() const {
    std::vector<BufferId> visible;
    for (BufferId buffer = 0; buffer < std::ssize(buffers_); ++buffer) {
      if (!lifetimes_[buffer].empty() && box_of(buffer).height >= kThinnest) visible.push_back(buffer);
    }
    std::ranges::stable_sort(visible, std::greater{}, [&](BufferId buffer) {
      const Frame box = box_of(buffer);
      return box.width * box.height;
    });
    visible.resize(std::min(visible.size(), kMaxBuffers));
    return visible;
  }

  void draw_addresses() {
    for (const int64_t address : byte_ticks(arena_bytes_)) {
      svg_.path(fmt::format("M{} {:.1f}h-4", box_.x, y_of(address)), kRule);
      svg_.text(box_.x - 8, y_of(address) + 4, address > 0 ? format_bytes(address) : "0", kDim, Anchor::kEnd, 11);
    }
    svg_.text(box_.x - 8, box_.y - 10, "address", kDim, Anchor::kEnd, 11);
  }

  void draw_buffers() {
    const std::vector<BufferId> visible = visible_buffers();
    svg_.open_group(R"(class="buffers" stroke="#fff" stroke-width="0.4")");
    for (const BufferId id : visible) {
      const Buffer& buffer = buffers_[id];
      const auto [begin, end] = lifetimes_[id];
      const Launch& first = launches_[begin];
      std::string_view origin = first.op->name;
      const Shades& shades = sections_.shades_of(buffer.name);
      std::string_view colour = begin < turn_ ? shades.forward : shades.backward;
      if (buffer.kind != BufferKind::kTemporary) std::tie(origin, colour) = std::pair("batch", kBatchColour);
      if (first.workspace == id) std::tie(origin, colour) = std::pair("workspace", kWorkspaceColour);
      svg_.rectangle(box_of(id), fill(colour),
                     fmt::format("{:.80} ({})\n{} at {}, kernels {} to {}", buffer.name, origin,
                                 format_bytes(buffer.bytes), format_bytes(plan_.offsets[id]), begin + 1, end));
    }
    svg_.close_group();
    for (const BufferId id : visible) svg_.label(box_of(id), buffers_[id].name);
  }

  // One step for each column of pixels, at the most that is live in it.
  void draw_live_bytes() {
    const std::vector<int64_t>& live = plan_.live_bytes;
    const int64_t stride = std::ssize(live) / static_cast<int64_t>(box_.width) + 1;
    std::string path = fmt::format("M{} {}", box_.x, box_.bottom());
    for (int64_t begin = 0; begin < std::ssize(live); begin += stride) {
      const int64_t end = std::min(begin + stride, std::ssize(live));
      path +=
          fmt::format("V{:.1f}H{:.1f}", y_of(*std::max_element(live.begin() + begin, live.begin() + end)), x_of(end));
    }
    svg_.path(path, fmt::format(R"({} stroke-width="0.8" opacity="0.55")", kTrace));

    const auto peak = std::ranges::max_element(live) - live.begin();
    const double x = x_of(peak + 0.5);
    svg_.path(fmt::format("M{:.1f} {}V{}", x, box_.y - 5, box_.bottom()),
              R"(stroke="#e0393f" stroke-width="1.5" stroke-dasharray="5 3")");
    const std::string text = fmt::format("peak: {} live, in {:.40}", format_bytes(live[peak]), launches_[peak].label);
    const double half = text_width(text) / 2;
    svg_.text(std::clamp(x, box_.x + half, box_.right() - half), box_.y - 10, text,
              R"(class="peak" fill="#e0393f" font-weight="600")", Anchor::kMiddle);
  }

  // A strip that names the section of each run of launches. A stray launch or two does not end a run.
  void draw_sections() {
    const int count = static_cast<int>(launches_.size());
    const int reach = std::max(count / 150, 1);
    for (int begin = 0, end = 0; begin < count; begin = end) {
      const std::string& layer = launches_[begin].label;
      const std::string_view name = sections_.name_of(layer);
      const int limit = begin < turn_ ? turn_ : count;
      for (int next = end = begin; next < std::min(end + reach, limit); ++next) {
        if (sections_.name_of(launches_[next].label) == name) end = next + 1;
      }
      const Frame run{x_of(begin), box_.bottom() + 5, x_of(end) - x_of(begin), 15};
      if (run.width < 1) continue;
      const Shades& shades = sections_.shades_of(layer);
      svg_.rectangle(run, fill(begin < turn_ ? shades.forward : shades.backward), name);
      svg_.label(run, name);
    }
    const double y = box_.bottom() + 36;
    svg_.path(fmt::format("M{:.1f} {}v16", x_of(turn_), y - 13), kRule);
    svg_.text(box_.x, y, "forward", kDim);
    svg_.text(x_of(turn_) + 7, y, "backward", kDim);
    svg_.text(box_.right(), y, fmt::format("{} kernels, in order", count), kDim, Anchor::kEnd);
  }

  void draw_legend() {
    const double y = box_.bottom() + 60;
    double x = box_.x;
    for (const auto& [colour, meaning] :
         {std::pair<std::string_view, std::string_view>{kShades[0].forward, "made going forward"},
          {kShades[0].backward, "gradients and recomputed values"},
          {kWorkspaceColour, "workspace"},
          {kBatchColour, "batch"}}) {
      svg_.rectangle({x, y - 9, 10, 10}, fill(colour));
      svg_.text(x + 15, y, meaning, kDim);
      x += text_width(meaning) + 30;
    }
    svg_.path(fmt::format("M{:.1f} {}h14", x, y - 4), kTrace);
    svg_.text(x + 19, y, "bytes live", kDim);
  }

  const ProgramPlan& plan_;
  const int64_t arena_bytes_;
  const Frame box_;
  Svg& svg_;
  const std::vector<Buffer>& buffers_ = plan_.program.buffers;
  const std::vector<Launch>& launches_ = plan_.program.launches;
  const std::vector<Lifetime> lifetimes_ = find_lifetimes(plan_.program);
  const Sections sections_{plan_.program};
  const int turn_ = turning_point(plan_.program);
};

}  // namespace

void draw_arena_map(const ProgramPlan& plan, int64_t arena_bytes, const Frame& box, Svg& svg) {
  ArenaMap(plan, arena_bytes, box, svg).draw();
}

}  // namespace traind::plot
