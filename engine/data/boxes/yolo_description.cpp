// YOLO's data.yaml, and the files that only name its classes.

#include <yaml-cpp/yaml.h>

#include "base/bucket_uri.h"
#include "base/error.h"
#include "base/text.h"
#include "engine/data/boxes/photo_paths.h"
#include "engine/data/boxes/readers.h"
#include "engine/data/text_file.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostDescriptionBytes = 1 << 20;
constexpr size_t kMostEntries = 256;

// A blank line between two names keeps its index.
YoloClasses read_names(const Source& source, const fs::path& file) {
  YoloClasses classes{.file = file};
  int64_t first = 0;
  for_each_line(read_text(source.open(file), kMostDescriptionBytes), [&](int64_t number, std::string_view name) {
    if (first == 0) first = number;
    classes.names.emplace(number - first, name);
  });
  return classes;
}

class Description {
 public:
  Description(const Source& source, const fs::path& file) : source_(source), file_(file) {
    const std::string text = read_text(source.open(file), kMostDescriptionBytes);
    YAML::Node root;
    try {
      root = YAML::Load(text);
    } catch (const YAML::Exception& error) {
      refuse("{}, line {}: it is no YAML: {}", file.string(), error.mark.line + 1, error.msg);
    }
    if (!root.IsMap()) refuse("{} has no keys; a YOLO set's has train, val and names", file.string());
    for (const auto& entry : root) keys_.emplace(folded(entry.first.Scalar()), entry.second);
  }

  YoloClasses classes() const {
    YoloClasses classes{.file = file_};
    const YAML::Node names = value("names");
    if (names.IsScalar()) {
      const std::optional<fs::path> list = locate(names.Scalar());
      if (!list) refuse_at(names, "names must be a list, a map from indices, or the path of a file of names");
      classes = read_names(source_, *list);
    }
    for (const auto& entry : names) {
      const YAML::Node name = names.IsMap() ? entry.second : static_cast<const YAML::Node&>(entry);
      const std::optional<int64_t> index =
          names.IsMap() ? parse_count(entry.first.Scalar()) : std::ssize(classes.names);
      if (!index || *index > INT32_MAX) refuse_at(entry.first, "the keys of names must be the classes' indices");
      if (!name.IsScalar() || stripped(name.Scalar()).empty() || name.Scalar().size() > kMostNameBytes) {
        refuse_at(names, fmt::format("the class {} has no name; write a name such as null in quotes", *index));
      }
      if (!classes.names.emplace(*index, name.Scalar()).second) {
        refuse_at(name, fmt::format("the class {} has two names", *index));
      }
    }
    if (const YAML::Node shape = value("kpt_shape"); shape.IsSequence() && shape.size() == 2) {
      classes.keypoint_numbers = int64_t{parse_side(shape[0].Scalar())} * parse_side(shape[1].Scalar());
    }
    return classes;
  }

  // Roboflow names a part's folder even if the part is empty, so only the training photos must be there.
  std::vector<BoxExport> exports(const ScanRequest& request, std::vector<std::string>& warnings) const {
    std::vector<BoxExport> found;
    for (const auto& [key, node] : keys_) {
      const std::optional<Part> part = part_named(key);
      if (!part || node.IsNull()) continue;
      if (node.size() > kMostEntries)
        refuse_at(node, fmt::format("{} has over {} paths, which is the limit", key, kMostEntries));
      for (const YAML::Node& entry :
           node.IsSequence() ? std::vector<YAML::Node>(node.begin(), node.end()) : std::vector{node}) {
        if (!entry.IsScalar()) refuse_at(node, key + " must be a path, or a list of paths");
        if (stripped(entry.Scalar()).empty()) continue;
        if (const std::optional<fs::path> path = locate(entry.Scalar())) {
          found.push_back(export_at(*path, *part));
          continue;
        }
        const std::string fault =
            fmt::format("{} is {:?}, and there is no such folder or list within the data roots", key, entry.Scalar());
        if (part == Part::kTrain && !request.is_only_scored) refuse_at(entry, fault);
        if (part != Part::kValidation) continue;
        if (request.is_only_scored) refuse_at(entry, fault);
        warnings.push_back(fmt::format("{}: {}, so it is not validated on", file_.string(), fault));
      }
    }
    if (found.empty()) refuse("{} names no photos; it needs a key train, with their folder or list", file_.string());
    return found;
  }

 private:
  // An alias could repeat a long one many times.
  static constexpr size_t kMostNameBytes = 1024;

  YAML::Node value(const std::string& key) const { return keys_.contains(key) ? keys_.at(key) : YAML::Node(); }

  [[noreturn]] void refuse_at(const YAML::Node& node, std::string_view fault) const {
    refuse("{}, line {}: {}", file_.string(), node.Mark().line + 1, fault);
  }

  static fs::path joined(const fs::path& folder, std::string_view path) {
    const fs::path whole = normal_path(joined_path(folder, path));
    return whole.has_filename() ? whole : whole.parent_path();
  }

  // `path` and absolute paths are often those of another computer. Roboflow writes "../train" for what lies beside the
  // file.
  std::optional<fs::path> locate(const std::string& text) const {
    const fs::path own = file_.parent_path();
    const std::string written = about(file_.native(), [&] { return portable_path(stripped(text)); });
    std::vector<fs::path> places;
    if (const std::string top(stripped(value("path").Scalar())); !top.empty()) {
      const std::string root = about(file_.native(), [&] { return portable_path(top); });
      for (const std::string_view ending : path_endings(root))
        places.push_back(joined(joined_path(own, ending), written));
    }
    if (written.starts_with("../"))
      places.insert(places.empty() ? places.end() : places.begin() + 1, joined(own, written.substr(3)));
    places.push_back(joined(own, written));
    // What is left of "old/val/images" must not be the images of another part.
    for (const std::string_view ending : path_endings(written)) {
      if (part_in_name(ending) || !part_in_name(written)) places.push_back(joined(own, ending));
    }
    const auto found = std::ranges::find_if(
        places, [&](const fs::path& place) { return finds_folder(source_, place) || finds_file(source_, place); });
    return found == places.end() ? std::nullopt : std::optional(*found);
  }

  BoxExport export_at(const fs::path& path, Part part) const {
    BoxExport found{.format = AnnotationFormat::kYolo, .photos = path, .part = part, .top = file_.parent_path()};
    if (!finds_folder(source_, path)) return found;
    if (finds_folder(source_, path / "images")) found.photos /= "images";
    found.labels = labels_for(source_, found.photos);
    return found;
  }

  const Source& source_;
  fs::path file_;
  std::map<std::string, YAML::Node> keys_;
};

}  // namespace

std::vector<BoxExport> read_yolo_description(const ScanRequest& request, const fs::path& file, YoloClasses& classes,
                                             std::vector<std::string>& warnings) {
  const Description description(request.source, file);
  classes = description.classes();
  return description.exports(request, warnings);
}

YoloClasses find_yolo_classes(const Source& source, const fs::path& folder) {
  constexpr int kLevels = 3;
  fs::path place = folder;
  for (int level = 0; level < kLevels && !place.empty(); ++level, place = place.parent_path()) {
    for (const char* name : {"data.yaml", "dataset.yaml"}) {
      if (!finds_file(source, place / name)) continue;
      if (YoloClasses classes = Description(source, place / name).classes(); !classes.names.empty()) return classes;
    }
    for (const char* name : {"classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt"}) {
      if (finds_file(source, place / name) && !starts_with_row(source, place / name))
        return read_names(source, place / name);
    }
  }
  return {};
}

}  // namespace traind
