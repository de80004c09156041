#include "engine/data/shards/shard_list.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/path_pattern.h"
#include "base/text.h"
#include "engine/data/cells.h"
#include "engine/data/shards/shard_pattern.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr std::string_view kDigits = "0123456789";
constexpr const char* kTrain = "train";
constexpr const char* kValidation = "validation";
constexpr const char* kTest = "test";

// Empty for a word that names no split. "testset" is "test".
std::string split_called(std::string_view word) {
  for (const std::string_view ending : {"set", "data"}) {
    if (word.ends_with(ending)) word.remove_suffix(ending.size());
  }
  if (is_among(word, "train training")) return kTrain;
  if (is_among(word, "val valid validation validate dev eval")) return kValidation;
  if (is_among(word, "test testing holdout")) return kTest;
  return word == "trainval" ? "trainval" : "";
}

// With its slash. Empty for a name without one.
std::string folder_in(const std::string& name) { return name.substr(0, name.rfind('/') + 1); }

fs::path within(const fs::path& top, const std::string& folder) {
  return folder.empty() ? top : top / folder.substr(0, folder.size() - 1);
}

// The shards that a pattern matches, by their splits. Those whose names say nothing have the split "".
class Splits {
 public:
  Splits(const Source& source, const fs::path& path) : pattern_(source, path) {
    for (const std::string& name : pattern_.names()) {
      if (const std::string folder = folder_in(name); !descriptions_.contains(folder)) {
        const auto describe = name.ends_with(".tar") ? describe_tar_files : describe_tfrecord_files;
        descriptions_.emplace(folder, describe(source, within(pattern_.folder(), folder)));
      }
      names_[split_of(name)].push_back(name);
    }
  }

  const ShardPattern& pattern() const { return pattern_; }
  const std::map<std::string, Names>& names() const { return names_; }
  const Description& description_of(const std::string& name) const { return descriptions_.at(folder_in(name)); }

  // Null if it is not listed.
  const Description::Shard* listed(const std::string& name) const {
    const auto& shards = description_of(name).shards;
    const auto found = shards.find(name.substr(folder_in(name).size()));
    return found == shards.end() ? nullptr : &found->second;
  }

  // A set's own name may have such a word too, so the last one counts. TFDS has the split before ".tfrecord-".
  std::string split_of(const std::string& name) const {
    const auto normal = [](const std::string& split) {
      return split_called(split).empty() ? split : split_called(split);
    };
    if (const Description::Shard* shard = listed(name)) return normal(shard->split);
    const std::string file = name.substr(folder_in(name).size());
    if (const std::string stem = file.substr(0, file.find(".tfrecord-"));
        stem != file && stem.find('-') != std::string::npos) {
      return normal(stem.substr(stem.rfind('-') + 1));
    }
    const std::vector<std::string> words = words_in(name);
    const auto last =
        std::find_if(words.rbegin(), words.rend(), [](const auto& word) { return !split_called(word).empty(); });
    return last == words.rend() ? "" : split_called(*last);
  }

  // Whether there is no choice to make: there is one split, or the pattern names each, as "{train,val}-*.tar" does.
  bool are_all_meant() const {
    std::set<std::string> written;
    for (const std::string& word : words_in(pattern_.text())) written.insert({word, split_called(word)});
    written.erase("");
    return names_.size() == 1 ||
           std::ranges::all_of(names_, [&](const auto& split) { return written.contains(split.first); });
  }

  // One that is shorter than a list of the names, and in which no number is fixed.
  fs::path glob_for(const std::string& split) const {
    const Names& names = names_.at(split);
    std::string start(names.front().begin(), std::ranges::mismatch(names.front(), names.back()).in1);
    if (names.size() > 1) start = start.substr(0, start.find_last_not_of(kDigits) + 1) + "*";
    return pattern_.folder() / start;
  }

 private:
  ShardPattern pattern_;
  // By the folder, as folder_in gives it.
  std::map<std::string, Description> descriptions_;
  std::map<std::string, Names> names_;
};

std::string examples_of(const Splits& splits, const std::set<std::string>& left_out) {
  constexpr int kMostShown = 4;
  Names examples;
  for (const auto& [split, names] : splits.names()) {
    if (!left_out.contains(split) && examples.size() < kMostShown) examples.push_back(names.front());
  }
  return fmt::format("{}", fmt::join(examples, ", "));
}

const Names& choose_split(const Splits& splits, const fs::path& path, bool is_only_scored, Names& warnings) {
  if (splits.are_all_meant()) return splits.pattern().names();
  const auto& all = splits.names();
  const char* chosen = is_only_scored ? (all.contains(kValidation) ? kValidation : kTest) : kTrain;
  if (!all.contains(chosen)) {
    // The advice must not be to train on what is for scoring.
    const auto other =
        std::ranges::find_if(all, [](const auto& split) { return split.first != kValidation && split.first != kTest; });
    refuse(
        "{} has shards of several splits, such as {}, and none is called {}; name those to use with a pattern, such as "
        "{}",
        path.string(), examples_of(splits, {}), is_only_scored ? "validation or test" : kTrain,
        splits.glob_for(other == all.end() ? all.rbegin()->first : other->first).string());
  }
  // Nobody expects the usual others to be trained on.
  if (const std::string others = examples_of(splits, {kTrain, kValidation, kTest});
      !others.empty() && !is_only_scored) {
    warnings.push_back(fmt::format("of {}, only the shards called train are trained on, and not those such as {}",
                                   path.string(), others));
  }
  return all.at(chosen);
}

// A name around the last number that it has before any "-of-N".
struct Numbered {
  std::string before;
  int64_t number;
  size_t width;
  std::string after;
  std::optional<int64_t> total;

  std::string with(int64_t other) const { return fmt::format("{}{:0{}}{}", before, other, width, after); }
};

std::optional<Numbered> numbered(const std::string& name) {
  const size_t of = name.rfind("-of-");
  const size_t end = name.find_last_of(kDigits, of) + 1;
  const size_t start = end == 0 ? 0 : name.find_last_not_of(kDigits, end - 1) + 1;
  const std::optional<int64_t> number = parse_count(name.substr(start, end - start));
  if (!number || *number >= kMaxShards) return std::nullopt;
  Numbered parts{name.substr(0, start), *number, end - start, name.substr(end)};
  if (end == of) parts.total = parse_count(name.substr(of + 4, name.find_first_not_of(kDigits, of + 4) - of - 4));
  if (parts.total > kMaxShards) parts.total.reset();
  return parts;
}

[[noreturn]] void refuse_missing(const fs::path& shard, std::string_view evidence) {
  refuse("the shard {} is missing, {}; put it back, or name those that are there with a range such as {{000..127}}",
         shard.string(), evidence);
}

// A shard that the pattern would not match was left out on purpose.
void check_series(const ShardPattern& pattern, const Names& names, Names& warnings) {
  std::map<std::pair<std::string, std::string>, std::map<int64_t, Numbered>> all;
  for (const std::string& name : names) {
    if (const std::optional<Numbered> parts = numbered(name)) {
      all[{parts->before, parts->after}].emplace(parts->number, *parts);
    }
  }
  bool has_warned = false;
  for (const auto& series : all | std::views::values) {
    const Numbered& lowest = series.begin()->second;
    const int64_t highest = series.rbegin()->first;
    // Some programs count "-of-N" from 1.
    const int64_t first = lowest.total ? int64_t{lowest.number > 0 && highest == *lowest.total} : lowest.number;
    const int64_t end = lowest.total ? first + *lowest.total : highest;
    // Numbers that are far apart, such as dates, are no series.
    if (!lowest.total && (has_warned || end - first > 2 * std::ssize(series))) continue;
    for (int64_t number = first; number < end; ++number) {
      if (series.contains(number) || !pattern.would_match(lowest.with(number))) continue;
      const fs::path shard = pattern.folder() / lowest.with(number);
      if (lowest.total) refuse_missing(shard, fmt::format("as only {} of its series are there", series.size()));
      warnings.push_back(fmt::format("there is no {}, though there are shards before and after it", shard.string()));
      has_warned = true;
      break;
    }
  }
}

void check_listed(const Splits& splits, const Names& names) {
  std::set<std::pair<std::string, std::string>> checked;
  for (const std::string& name : names) {
    const Description::Shard* own = splits.listed(name);
    if (own == nullptr || !checked.emplace(folder_in(name), own->split).second) continue;
    const Description& description = splits.description_of(name);
    for (const auto& [file, shard] : description.shards) {
      const std::string other = folder_in(name) + file;
      if (shard.split == own->split && !std::ranges::binary_search(names, other) &&
          splits.pattern().would_match(other)) {
        refuse_missing(splits.pattern().folder() / other, fmt::format("though {} lists it", description.file.string()));
      }
    }
  }
}

ClassList class_list_in(const Source& source, const fs::path& folder, const ShardList& list,
                        const std::string& label_field, bool is_usual_field) {
  const auto& counts = list.description.class_counts;
  ClassList own =
      read_tfds_classes(source, folder, label_field, counts.contains(label_field) ? counts.at(label_field) : 0);
  if (!own.names.empty() || counts.contains(label_field)) return own;
  if (!is_usual_field) return {};
  own = read_class_list(source, folder);
  const bool is_one_split = !split_called(folded(folder.filename().native())).empty();
  return own.names.empty() && is_one_split ? read_class_list(source, folder.parent_path()) : own;
}

}  // namespace

ShardList list_shards(const Source& source, const fs::path& path, bool is_only_scored) {
  const Splits splits(source, path);
  ShardList list{.folder = splits.pattern().folder()};
  const Names& names = choose_split(splits, path, is_only_scored, list.warnings);
  check_listed(splits, names);
  check_series(splits.pattern(), names, list.warnings);
  for (const std::string& name : names) {
    const Description::Shard* listed = splits.listed(name);
    list.shards.push_back({name, listed == nullptr ? std::nullopt : listed->samples});
  }
  list.description = splits.description_of(names.front());
  list.description.shards.clear();
  if (const auto* listed = splits.listed(names.front()); listed != nullptr && !listed->label_field.empty()) {
    list.description.label_field = listed->label_field;
  }
  return list;
}

fs::path find_validation_shards(const Source& source, const fs::path& path) {
  const Splits splits(source, path);
  const auto& all = splits.names();
  if (splits.are_all_meant() || !all.contains(kTrain) || !all.contains(kValidation)) return {};
  const Names& names = all.at(kValidation);
  const fs::path glob = splits.glob_for(kValidation);
  // Where the names begin as those of another split do, the set that is only scored still has its own alone.
  const bool is_expressible = std::ranges::none_of(names, has_pattern_letters) && glob != path &&
                              folder_in(names.front()) == folder_in(names.back());
  return is_expressible ? glob : fs::path();
}

ClassList find_class_list(const Source& source, const ShardList& list, const std::string& label_field,
                          bool is_usual_field) {
  std::set<std::string> folders;
  for (const ShardList::Shard& shard : list.shards) folders.insert(folder_in(shard.name));
  std::optional<ClassList> first;
  for (const std::string& folder : folders) {
    ClassList own = class_list_in(source, within(list.folder, folder), list, label_field, is_usual_field);
    if (first && own.names != first->names) {
      refuse("the shards in {} and in {} have different lists of classes, so their labels mean different things",
             within(list.folder, *folders.begin()).string(), within(list.folder, folder).string());
    }
    if (!first) first = std::move(own);
  }
  return std::move(*first);
}

}  // namespace traind
