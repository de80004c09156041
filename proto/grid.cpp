#include "proto/grid.h"

#include <fmt/format.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <cctype>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "proto/job_file.h"
#include "proto/spec_fields.h"

namespace traind {
namespace {

constexpr int kMaxAxes = 64;
constexpr size_t kMaxGridBytes = 16 << 20;
constexpr size_t kMaxNameBytes = 128;
constexpr size_t kMostQuotedBytes = 100;

std::string_view without_spaces(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// The length of the first value in `text`. Only a value that starts as JSON's lists, objects and strings do can hold a
// comma, so a stray bracket or quote in a plain text is no trouble.
size_t first_value_length(std::string_view text) {
  const std::string_view start = without_spaces(text);
  if (start.find_first_of("[{\"") != 0) return std::min(text.find(','), text.size());
  int depth = 0;
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') is_quoted = !is_quoted;
    if (is_quoted) {
      if (text[i] == '\\') ++i;
      continue;
    }
    if (text[i] == '[' || text[i] == '{') ++depth;
    if (text[i] == ']' || text[i] == '}') --depth;
    if (text[i] == ',' && depth <= 0) return i;
  }
  if (is_quoted || depth > 0) {
    refuse("the grid's value {} lacks its closing {}", shortened(start, kMostQuotedBytes),
           is_quoted ? "quote" : "bracket");
  }
  return text.size();
}

void check_size(const v1::SubmitGridRequest& request, const std::vector<GridAxis>& axes) {
  double jobs = request.has_folds() ? request.folds() : 1;  // 64 axes may overflow any integer.
  size_t bytes = request.spec().ByteSizeLong();
  for (const GridAxis& axis : axes) {
    jobs *= static_cast<double>(axis.values.size());
    bytes += std::ranges::max(axis.values, {}, &std::string::size).size();
  }
  if (jobs > kMaxGridJobs) refuse("the grid has {:g} jobs, and the limit is {}", jobs, kMaxGridJobs);
  if (const size_t total = bytes * static_cast<size_t>(jobs); total > kMaxGridBytes) {
    refuse("the grid's {} job files take {} together, and the limit is {}", jobs,
           format_bytes(static_cast<int64_t>(total)), format_bytes(kMaxGridBytes));
  }
}

std::vector<GridAxis> axes_of(const v1::SubmitGridRequest& request) {
  if (request.grid().empty() && !request.has_folds()) refuse("the grid has no field to vary, and no folds");
  if (request.grid_size() > kMaxAxes)
    refuse("the grid has {} axes, and the limit is {}", request.grid_size(), kMaxAxes);
  if (request.has_folds() && request.folds() < 2) refuse("folds is {}, and must be at least 2", request.folds());
  std::vector<GridAxis> axes;
  for (const std::string& text : request.grid()) {
    GridAxis axis = parse_grid_axis(text);
    if (std::ranges::count(axes, axis.field, &GridAxis::field) > 0) {
      refuse("the grid has {} twice; give all of its values at once", shortened(axis.field, kMostQuotedBytes));
    }
    if (request.has_folds() &&
        (axis.field == "data.fold" || axis.field == "data.folds" || axis.field == "data.validation_fraction")) {
      refuse("the grid varies {}, which its folds replace; give only one of them", axis.field);
    }
    axes.push_back(std::move(axis));
  }
  check_size(request, axes);
  return axes;
}

std::string_view last_key(std::string_view field) { return field.substr(field.rfind('.') + 1); }

// "lr" for "optimizer.lr", where that still tells which field it is.
std::string_view short_name(const GridAxis& axis, const std::vector<GridAxis>& axes) {
  const std::string_view key = last_key(axis.field);
  const auto sharing = std::ranges::count(axes, key, [](const GridAxis& other) { return last_key(other.field); });
  const bool is_vague = key.empty() || key == "name" || axis.field.starts_with("phases.") ||
                        std::isdigit(static_cast<unsigned char>(key[0])) != 0;
  return is_vague || sharing > 1 ? axis.field : key;
}

// A point while its axes are applied.
struct Draft {
  v1::JobSpec spec;
  std::vector<std::string> title;
  std::vector<std::string> name;
};

std::vector<Draft> along(const std::vector<Draft>& drafts, const GridAxis& axis, std::string_view name) {
  std::vector<Draft> result;
  for (const Draft& draft : drafts) {
    for (const std::string& value : axis.values) {
      Draft& next = result.emplace_back(draft);
      const std::string assignment = axis.field + "=" + value;
      try {
        override_field(next.spec, assignment);
      } catch (const Error& error) {
        fail(error.code(), "the grid's {}: {}", shortened(assignment, kMostQuotedBytes), error.what());
      }
      if (axis.values.size() == 1) continue;
      next.title.push_back(shortened(assignment, kMostQuotedBytes));
      const bool is_quoted = value.size() > 2 && value.starts_with('"') && value.ends_with('"');
      if (axis.field == "name") continue;
      next.name.push_back(fmt::format("{}={}", name, is_quoted ? value.substr(1, value.size() - 2) : value));
    }
  }
  return result;
}

std::vector<Draft> along_folds(const std::vector<Draft>& drafts, int folds) {
  std::vector<Draft> result;
  for (const Draft& draft : drafts) {
    for (int fold = 0; fold < folds; ++fold) {
      Draft& next = result.emplace_back(draft);
      v1::DataSpec& data = *next.spec.mutable_data();
      data.clear_validation_fraction();
      data.set_folds(folds);
      data.set_fold(fold);
      next.title.push_back(fmt::format("fold {}", fold));
      next.name.push_back(fmt::format("fold={}", fold));
    }
  }
  return result;
}

std::string canonical_bytes(const v1::JobSpec& spec) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream stream(&bytes);
    google::protobuf::io::CodedOutputStream coded(&stream);
    coded.SetSerializationDeterministic(true);
    spec.SerializeToCodedStream(&coded);
  }
  return bytes;
}

void check_distinct(const std::vector<Draft>& drafts) {
  std::map<std::string, const Draft*> seen;
  for (const Draft& draft : drafts) {
    const auto [earlier, is_new] = seen.try_emplace(canonical_bytes(draft.spec), &draft);
    if (!is_new) {
      refuse("the grid has the same job twice: with {}, and with {}", fmt::join(earlier->second->title, ", "),
             fmt::join(draft.title, ", "));
    }
  }
}

// A name that would be too long ends in the job's number instead. One that was too long before is left to be refused.
void set_name(Draft& draft, size_t number) {
  if (draft.name.empty() || draft.spec.name().size() > kMaxNameBytes) return;
  if (!draft.spec.name().empty()) draft.name.insert(draft.name.begin(), draft.spec.name());
  const std::string name = fmt::format("{}", fmt::join(draft.name, " "));
  const std::string ending = fmt::format(" #{}", number);
  draft.spec.set_name(name.size() <= kMaxNameBytes ? name : shortened(name, kMaxNameBytes - ending.size()) + ending);
}

}  // namespace

GridAxis parse_grid_axis(std::string_view text) {
  const size_t equals = text.find('=');
  if (equals == std::string_view::npos) {
    refuse("the grid's {:?} is not FIELD=VALUE,VALUE,..., as in optimizer.lr=1e-3,1e-4",
           shortened(text, kMostQuotedBytes));
  }
  GridAxis axis{.field = std::string(without_spaces(text.substr(0, equals)))};
  const std::string field = shortened(axis.field, kMostQuotedBytes);
  for (text.remove_prefix(equals); !text.empty();) {
    text.remove_prefix(1);  // The "=", or a comma.
    const size_t length = first_value_length(text);
    axis.values.emplace_back(without_spaces(text.substr(0, length)));
    text.remove_prefix(length);
    if (axis.values.back().empty()) refuse("the grid has an empty value for {}; null unsets a field", field);
    if (axis.values.size() > kMaxGridJobs) refuse("the grid has over {} values for {}, the limit", kMaxGridJobs, field);
  }
  return axis;
}

std::vector<GridPoint> expand_grid(const v1::SubmitGridRequest& request, const std::string& sweep) {
  const std::vector<GridAxis> axes = axes_of(request);
  std::vector<Draft> drafts{{.spec = request.spec()}};
  for (const GridAxis& axis : axes) drafts = along(drafts, axis, short_name(axis, axes));
  if (request.has_folds()) drafts = along_folds(drafts, request.folds());
  check_distinct(drafts);

  std::vector<GridPoint> points;
  for (Draft& draft : drafts) {
    set_name(draft, points.size() + 1);
    const std::string label = draft.spec.mutable_labels()->insert({kSweepLabel, sweep}).first->second;
    if (!points.empty() && label != points.front().spec.labels().at(kSweepLabel)) {
      refuse("the grid varies labels.{}, which its jobs must share; use another label", kSweepLabel);
    }
    points.push_back({std::move(draft.spec), fmt::format("{}", fmt::join(draft.title, ", "))});
  }
  return points;
}

}  // namespace traind
