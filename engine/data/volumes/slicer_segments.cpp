#include "engine/data/volumes/slicer_segments.h"

#include <fmt/format.h>

#include <map>

#include "base/error.h"
#include "engine/data/dataset.h"
#include "engine/data/volumes/nrrd.h"

namespace traind {
namespace {

using Segments = std::map<int32_t, std::string>;

// Unset for a file that is damaged or gone, which the set then leaves out.
std::optional<Segments> segments_of(const Source& source, const std::filesystem::path& labels) {
  if (labels.extension() != ".nrrd") return Segments();
  try {
    const std::unique_ptr<VolumeFile> file = open_volume(source.open(labels), 0, &source);
    const auto* nrrd = dynamic_cast<const NrrdVolume*>(file.get());
    return nrrd != nullptr ? nrrd->segments() : Segments();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDataLoss && error.code() != ErrorCode::kNotFound) throw;
    return std::nullopt;
  }
}

}  // namespace

void name_classes_by_segments(const Source& source, CaseListing& listing) {
  struct Use {
    int32_t value;
    const std::filesystem::path* file;
  };
  std::map<std::string, Use> first_uses;
  Segments classes;
  bool all_are_named = true;
  std::string two_names;
  for (const CaseFiles& files : listing.cases) {
    const std::optional<Segments> segments = segments_of(source, files.labels);
    if (!segments) continue;
    all_are_named = all_are_named && !segments->empty();
    for (const auto& [value, name] : *segments) {
      const Use first = first_uses.emplace(name, Use{value, &files.labels}).first->second;
      if (first.value != value) {
        refuse("the segment {:?} has the value {} in {}, and {} in {}; give it one value in all labels", name,
               first.value, first.file->string(), value, files.labels.string());
      }
      const std::string& known = classes.emplace(value, name).first->second;
      if (known == name || !two_names.empty()) continue;
      two_names = fmt::format("the value {} is the segment {:?} in {}, and {:?} in {}; they are trained as one class",
                              value, known, first_uses.at(known).file->string(), name, files.labels.string());
    }
  }
  if (!two_names.empty()) listing.warnings.push_back(two_names);
  DatasetJson& description = listing.description;
  if (!all_are_named || classes.empty() || std::ssize(classes) >= kMaxVoxelClasses) return;
  if (!description.classes.empty() || !description.regions_refusal.empty()) return;
  description.classes = std::move(classes);
  description.classes.emplace(0, "background");
}

}  // namespace traind
