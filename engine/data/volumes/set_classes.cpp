#include "engine/data/volumes/set_classes.h"

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "engine/data/parallel.h"

namespace traind {
namespace {

// Where dataset.json names the classes, labels are checked on opening only up to this many: a second or two.
constexpr int64_t kMostVoxelsToCheck = int64_t{1} << 29;

using ClassNames = std::map<int32_t, std::string>;

// A class without a name goes by its value. Those that only fill a larger model, after the last name, get none.
std::vector<std::string> class_names(const LabelValues& values, const ClassNames& names) {
  std::vector<std::string> classes;
  for (const int32_t value : values) {
    if (!names.empty() && value > names.rbegin()->first && values.back() + 1 == std::ssize(values)) break;
    classes.push_back(names.contains(value) ? names.at(value) : std::to_string(value));
  }
  return classes;
}

// The values of volumes' labels that are not ignored.
class Scan {
 public:
  // Refuses a value that `known` lacks, if it has classes. `whose` says where those come from.
  Scan(const LabelMap& known, std::string_view whose) : known_(known), whose_(whose) {}

  // Thread-safe.
  void add(StoredCase& one) {
    std::vector<float> labels;
    for (const int32_t value : one.scan_labels()) {
      if (!known_.classes.empty() && !known_.class_of(value)) {
        if (whose_.empty()) refuse_unlisted(value, one.labels_path());
        require_known({value}, known_.values(), one.labels_path(), whose_);
      }
      labels.push_back(static_cast<float>(value));
    }
    const std::scoped_lock lock(mutex_);
    found_.add(labels, one.labels_path());
  }

  LabelValues values() const {
    const LabelMap ignoring{.ignored = known_.ignored};
    LabelValues values = found_.values();
    std::erase_if(values, [&](int32_t value) { return ignoring.class_of(value).has_value(); });
    return values;
  }

  bool has_foreground() const {
    const auto is_foreground = [&](int32_t value) { return known_.is_foreground(known_.class_of(value).value_or(0)); };
    return known_.classes.empty() ? values().size() > 1 : std::ranges::any_of(values(), is_foreground);
  }

 private:
  const LabelMap& known_;
  const std::string_view whose_;
  std::mutex mutex_;
  FoundLabels found_;
};

}  // namespace

LabelMap given_labels(const VolumeOptions& options, const DatasetJson& description) {
  LabelMap map = options.labels;
  if (map.classes.empty()) map.classes = LabelMap::of(options.label_values).classes;
  if (map.classes.empty() && !description.regions_refusal.empty()) refuse("{}", description.regions_refusal);
  for (const auto& [value, name] : description.classes) {
    if (name == "ignore" && !map.listing(value)) map.ignored.push_back(value);
  }
  return map;
}

LabelMap named_labels(const DatasetJson& description, const std::vector<Label>& ignored) {
  LabelMap map{.ignored = ignored};
  for (auto [value, name] : description.classes) {
    if (map.listing(value)) continue;
    if (name.empty() || std::ranges::count(map.classes, name, &LabelMap::Class::name) > 0)
      name += std::to_string(value);
    map.classes.push_back({std::move(name), {value}});
  }
  map.sort();
  return map;
}

LabelValues choose_values(const LabelValues& found, const std::vector<Label>& ignored, int64_t classes,
                          const std::string& set) {
  if (found.empty() || found.front() != 0) return found;
  LabelValues values = choose_label_values(found, classes, set);
  const auto is_among_them = [&](Label label) { return std::ranges::binary_search(values, label); };
  return std::ranges::any_of(ignored, is_among_them) ? found : values;
}

SetClasses classes_of_volumes(std::span<StoredCase> cases, const StoredCase::Context& context,
                              const DatasetJson& description) {
  const VolumeOptions& options = context.options;
  const bool has_map = !options.labels.classes.empty();
  LabelMap known = given_labels(options, description);
  const bool is_given = !known.classes.empty();
  if (has_map && !known.listing(0)) known.add_zero_to_background();
  if (!is_given) known = named_labels(description, known.ignored);

  const std::string_view whose = is_given ? kJobsLabels : "dataset.json names";
  Scan scan(known, has_map ? "" : whose);
  int64_t voxels = 0;
  for (const StoredCase& one : cases) voxels += one.stored_voxels();
  const bool scans_all = description.classes.empty() || voxels <= kMostVoxelsToCheck;
  if (scans_all) for_each_index(std::ssize(cases), options.threads, [&](int64_t index) { scan.add(cases[index]); });
  for (size_t next = 0; !scans_all && options.needs_foreground && next < cases.size() && !scan.has_foreground();
       ++next) {
    scan.add(cases[next]);
  }

  SetClasses set{.labels = known, .has_foreground = scan.has_foreground() || (!scans_all && !options.needs_foreground)};
  if (has_map) {
    set.names = known.names();
    return set;
  }
  LabelValues values = known.classes.empty() ? scan.values() : known.values();
  std::ranges::sort(values);
  if (!is_given) values = choose_values(values, known.ignored, options.classes, context.folder.string());
  set.labels.classes = LabelMap::of(values).classes;
  set.names = class_names(values, description.classes);
  if (!values.empty() && values.front() == 0) {
    set.values = values;
  } else {
    for (size_t index = 0; index < set.names.size(); ++index) set.labels.classes[index].name = set.names[index];
  }
  return set;
}

void require_same_names(const StoredCase::Context& context, const DatasetJson& description) {
  const std::vector<std::string>& trained = context.options.class_names;
  const std::vector<LabelMap::Class>& classes = context.options.labels.classes;
  for (const auto& [value, name] : description.classes) {
    const size_t index = std::ranges::find(trained, name) - trained.begin();
    if (index >= std::min(trained.size(), classes.size())) continue;
    const auto has_name = [&, &name = name](Label label) {
      const auto found = description.classes.find(plain_label(label));
      return found != description.classes.end() && found->second == name;
    };
    if (std::ranges::any_of(classes[index].labels, has_name)) continue;
    refuse("{} gives {:?} the label {}, and in the job's training set it is {}; renumber these labels",
           (context.folder / "dataset.json").string(), name, value, label_text(classes[index].labels.front()));
  }
}

void refuse_without_foreground(const std::string& folder, size_t masks) {
  refuse("{} has no foreground: all {} masks hold only the background, so there is nothing to learn", folder, masks);
}

}  // namespace traind
