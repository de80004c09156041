#include "engine/data/shards/shard_pattern.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/path_pattern.h"
#include "engine/data/photo_set.h"
#include "engine/data/recognition.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWildcards = "*?[";
constexpr std::string_view kDigits = "0123456789";
constexpr int64_t kMaxComparisons = 100'000'000;

std::string_view without_compression(std::string_view name) {
  for (const std::string_view ending : {".gz", ".zst", ".xz", ".bz2", ".lz4", ".zlib"}) {
    if (name.ends_with(ending)) return name.substr(0, name.size() - ending.size());
  }
  return name;
}

bool matches(const std::string& glob, const std::string& name) {
  return ::fnmatch(glob.c_str(), name.c_str(), FNM_PATHNAME | FNM_NOESCAPE) == 0;
}

// Lists each folder once, however many names are looked for in it.
class Globber {
 public:
  Globber(const Source& source, fs::path top) : source_(source), top_(std::move(top)) {}

  // Gives the files that match `glob` within `within`, which is empty or ends in a slash.
  void find(const std::string& within, std::string_view glob, std::vector<std::string>& found) {
    const size_t slash = glob.find('/');
    const std::string part(glob.substr(0, slash));
    const std::string_view start = std::string_view(part).substr(0, part.find_first_of(kWildcards));
    const std::vector<Source::Entry>& entries = listing(within);
    for (auto entry = std::ranges::lower_bound(entries, start, {}, &Source::Entry::name);
         entry != entries.end() && (start == part ? entry->name == part : entry->name.starts_with(start)); ++entry) {
      if (++comparisons_ > kMaxComparisons) refuse("the pattern takes too long to match; use a glob or a range alone");
      const bool is_last = slash == std::string_view::npos;
      if ((entry->kind == Source::Kind::kFolder) == is_last || !matches(part, entry->name)) continue;
      is_last ? found.push_back(within + entry->name) : find(within + entry->name + "/", glob.substr(slash + 1), found);
    }
  }

 private:
  const std::vector<Source::Entry>& listing(const std::string& within) {
    if (!listings_.contains(within)) {
      listings_.emplace(within, source_.list(within.empty() ? top_ : top_ / within.substr(0, within.size() - 1)));
    }
    return listings_.at(within);
  }

  const Source& source_;
  fs::path top_;
  std::map<std::string, std::vector<Source::Entry>> listings_;
  int64_t comparisons_ = 0;
};

// Leaves out what lies beside shards, and the compressed copy of one that was unpacked. `names` is sorted.
void keep_shards(std::vector<std::string>& names, bool keeps_others_if_none) {
  std::vector<std::string> shards;
  for (const std::string& name : names) {
    const std::string_view plain = without_compression(name);
    if (is_shard_name(name) && (plain == name || !std::ranges::binary_search(names, plain))) shards.push_back(name);
  }
  if (!shards.empty() || !keeps_others_if_none) names = std::move(shards);
}

bool is_folder(const Source::Entry& entry) { return entry.kind == Source::Kind::kFolder; }
bool is_shard(const Source::Entry& entry) { return !is_folder(entry) && is_shard_name(entry.name); }
bool may_hold_photos(const Source::Entry& entry) { return is_folder(entry) || has_photo_extension(entry.name); }

struct Layout {
  fs::path folder;
  std::string glob = "*";
};

// A folder of classes may also hold the archive that it came from, and a class may be called "train".
std::optional<Layout> find_layout(const Source& source, fs::path folder) {
  std::vector<Source::Entry> entries = source.list(folder);
  if (entries.size() == 1 && is_folder(entries.front()) && matches("[0-9]*.[0-9]*.[0-9]*", entries.front().name)) {
    entries = source.list(folder /= entries.front().name);
  }
  if (std::ranges::any_of(entries, is_shard)) {
    const auto may_be_class = [&](const Source::Entry& entry) {
      return is_folder(entry) && std::ranges::any_of(source.list(folder / entry.name), may_hold_photos);
    };
    return std::ranges::none_of(entries, may_be_class) ? std::optional(Layout{folder}) : std::nullopt;
  }
  const auto train = std::ranges::find(entries, "train", &Source::Entry::name);
  if (train == entries.end() || !is_folder(*train)) return std::nullopt;
  entries = source.list(folder / "train");
  if (std::ranges::none_of(entries, is_shard) || std::ranges::any_of(entries, may_hold_photos)) return std::nullopt;
  return Layout{folder, "*/*"};
}

}  // namespace

bool is_shard_name(std::string_view name) {
  name = without_compression(name);
  for (const std::string_view ending : {".tar", ".tgz", ".tfrecord", ".tfrecords", ".tfrec", ".record"}) {
    if (name.ends_with(ending)) return true;
  }
  const std::string_view stem = name.substr(0, name.find_last_not_of(kDigits) + 1);
  return stem != name && (stem.ends_with("-of-") || stem.ends_with(".tfrecord-") || stem.ends_with(".tfrecords-"));
}

bool holds_shards(const Source& source, const fs::path& folder) { return find_layout(source, folder).has_value(); }

ShardPattern::ShardPattern(const Source& source, const fs::path& path) : folder_(literal_part_of(source, path)) {
  const bool is_literal = folder_.native() == path.native();
  if (is_literal && !source.is_folder(path)) {
    // Unlike parent_path(), this leaves a URI as it is written.
    folder_ = path.native().substr(0, std::max<size_t>(path.native().rfind('/'), 1));
    names_ = {text_ = path.filename()};
    return;
  }
  if (is_literal) {
    Layout layout = find_layout(source, path).value_or(Layout{path});
    folder_ = std::move(layout.folder);
    text_ = std::move(layout.glob);
  } else {
    text_ = path.native().substr(path.native().find_first_not_of('/', folder_.native().size()));
  }
  if (text_.find("**") != std::string::npos) refuse("{} has **, which is not read; write */ for each level", text_);

  Globber globber(source, folder_);
  const std::vector<std::string> parts = expand_braces(text_);
  std::vector<std::string_view> missing;
  for (const std::string& part : parts) {
    std::vector<std::string> found;
    globber.find("", part, found);
    if (part.find_first_of(kWildcards) != std::string::npos) {
      globs_.push_back(part);
      std::ranges::sort(found);
      keep_shards(found, !is_literal);
    }
    if (found.empty()) missing.push_back(part);
    std::ranges::move(found, std::back_inserter(names_));
    if (std::ssize(names_) > kMaxShards) refuse("{} has over {} shards, which is the limit", path.string(), kMaxShards);
  }
  if (is_literal && names_.empty()) {
    refuse("{} has 0 shards, which are files such as 000.tar, a.tfrecord or train-00000-of-00008", path.string());
  }
  if (missing.size() == parts.size()) refuse("no file matches {}", path.string());
  if (!missing.empty()) {
    refuse("the shard {} is missing{}; put it back, or name only those that are there",
           (folder_ / missing.front()).string(),
           missing.size() == 1 ? "" : fmt::format(", and so are {} more of {}", missing.size() - 1, text_));
  }
  std::ranges::sort(names_);
  names_.erase(std::ranges::unique(names_).begin(), names_.end());
}

bool ShardPattern::would_match(const std::string& name) const {
  return std::ranges::any_of(globs_, [&](const std::string& glob) { return matches(glob, name); });
}

}  // namespace traind
