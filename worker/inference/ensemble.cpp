#include "worker/inference/ensemble.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "worker/artifacts/manifest.h"
#include "worker/artifacts/weights_file.h"
#include "worker/config/label_fields.h"
#include "worker/inference/answers.h"

namespace traind {
namespace {

constexpr size_t kMostShownBytes = 200;

struct Classes {
  explicit Classes(const internal::Member& member)
      : names(open_checkpoint_weights("the checkpoint", member.checkpoint_folder())->classes),
        values(label_map_of(read_manifest(member.checkpoint_folder()).preprocessing()).values()) {}

  std::string shown_name(size_t index) const {
    return index < names.size() ? fmt::format("{:?}", names[index].substr(0, kMostShownBytes)) : "unnamed";
  }
  // Without any, masks hold the classes' numbers.
  Label value(size_t index) const { return index < values.size() ? as_number(values[index]) : Label(index); }

  std::vector<std::string> names;
  LabelValues values;
};

void check_classes(const internal::PredictTask& task) {
  const std::string& first_id = task.members(0).job_id();
  const Classes first(task.members(0));
  for (const internal::Member& member : task.members() | std::views::drop(1)) {
    const Classes other(member);
    if (first.names != other.names) {
      const size_t at = std::ranges::mismatch(first.names, other.names).in1 - first.names.begin();
      refuse("jobs {0} and {1} cannot be averaged, as their classes differ: output {2} is {3} in {0} and {4} in {1}",
             first_id, member.job_id(), at, first.shown_name(at), other.shown_name(at));
    }
    for (size_t at = 0; at < std::max(first.values.size(), other.values.size()); ++at) {
      if (first.value(at) == other.value(at)) continue;
      refuse("jobs {0} and {1} cannot be averaged, as their masks differ: class {2} is {3} in {0} and {4} in {1}",
             first_id, member.job_id(), first.shown_name(at), label_text(first.value(at)), label_text(other.value(at)));
    }
  }
}

}  // namespace

Ensemble::Ensemble(const internal::PredictTask& task) : task_(task) {
  if (task.members_size() < 2) return;
  if (task.member() == 0) check_classes(task);
  weights_ = {.own = task.members(task.member()).weight(), .total = 0};
  for (int index = 0; index < task.members_size(); ++index) {
    if (index == task.member()) weights_.earlier = weights_.total;
    weights_.total += task.members(index).weight();
  }
}

std::optional<v1::Prediction> Ensemble::attempt(std::span<const internal::Input* const> files,
                                                const std::function<void()>& read) const {
  const std::string note = files.front()->sums_file() + ".fault";
  if (!weights_.is_first() && std::filesystem::exists(note)) {
    return fault_in(files, [&] { refuse("{}", File::open(note, O_RDONLY).read_all()); });
  }
  std::optional<v1::Prediction> fault = fault_in(files, read);
  if (!fault || weights_.is_alone()) return fault;
  fault->set_error(fmt::format("for job {}: {}", task_.members(task_.member()).job_id(), fault->error()));
  File::open(note, O_WRONLY | O_CREAT | O_TRUNC, 0600).write(std::as_bytes(std::span(fault->error())));
  return fault;
}

}  // namespace traind
