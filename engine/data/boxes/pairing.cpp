#include "engine/data/boxes/pairing.h"

#include <algorithm>

#include "base/error.h"
#include "engine/data/boxes/photo_paths.h"
#include "engine/data/remote_scan.h"
#include "engine/data/text_file.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int kMostFolderDepth = 16;

// The paths below `top` of the files that are wanted.
void list_files(const Source& source, const fs::path& top, const std::function<bool(std::string_view)>& wants,
                std::vector<std::string>& files, const std::string& inner = "") {
  if (std::ranges::count(inner, '/') > kMostFolderDepth) {
    refuse("{} is over {} folders deep; does a link lead in a circle?", (top / inner).string(), kMostFolderDepth);
  }
  std::vector<std::string> folders;
  source.visit(top / inner, [&](const Source::Entry& entry) {
    if (entry.kind != Source::Kind::kFolder) {
      if (wants(entry.name)) files.push_back(inner + entry.name);
    } else if (entry.name != "__MACOSX" && entry.name != "@eaDir") {
      folders.push_back(inner + entry.name + '/');
    }
  });
  for (const std::string& folder : folders) list_files(source, top, wants, files, folder);
  if (inner.empty()) std::ranges::sort(files);
}

std::string_view without_extension(std::string_view file) { return file.substr(0, file.rfind('.')); }
std::string_view photo_stem(std::string_view name) {
  return has_photo_extension(name) ? without_extension(name) : name;
}
std::string_view last_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

class Pairing {
 public:
  struct Pair {
    // Each is a path within its folder. There need be no such photo, and the label may be empty.
    std::string photo;
    std::string label;
    PartSet parts = 0;
    bool is_listed = false;
  };

  Pairing(const Source& source, const BoxExport& from, const PairingRules& rules)
      : source_(source), from_(from), rules_(rules) {
    std::vector<std::string> photos;
    list_files(source, from.photos, has_photo_extension, photos);
    for (std::string& photo : photos) add(std::move(photo));
    found = pairs.size();
    std::vector<std::string> labels;
    list_files(
        source, from.labels, [&](std::string_view name) { return extension_of(name) == rules.extension; }, labels);
    match(std::move(labels));
    if (from.part || !(follow_lists() || follow_folders())) {
      for (Pair& pair : pairs) pair.parts = bit_of(from.part.value_or(Part::kTrain));
    }
  }

  // The first of them are the photos that were found.
  std::deque<Pair> pairs;
  size_t found = 0;
  int64_t list_bytes = 0;

 private:
  using Index = std::multimap<std::string_view, Pair*>;

  Pair& add(std::string photo) {
    Pair& pair = pairs.emplace_back(std::move(photo));
    by_stem_.emplace(photo_stem(pair.photo), &pair);
    by_last_stem_.emplace(last_name(photo_stem(pair.photo)), &pair);
    return pair;
  }

  // Its extension is a guess.
  Pair& add_missing(std::string_view stem) {
    return add(std::string(stem) + (found > 0 ? extension_of(pairs[0].photo) : ".jpg"));
  }

  // Of two photos with this stem, it is the one that `name` ends like.
  static Pair* find(const Index& index, std::string_view stem, std::string_view name) {
    const auto [first, end] = index.equal_range(stem);
    if (first == end) return nullptr;
    if (std::next(first) == end) return first->second;
    const auto has_name = [&](const Index::value_type& one) { return last_name(one.second->photo) == last_name(name); };
    return std::count_if(first, end, has_name) == 1 ? std::find_if(first, end, has_name)->second : nullptr;
  }

  static bool take(Pair* pair, std::string& label) {
    if (pair == nullptr || !pair->label.empty()) return false;
    pair->label = std::exchange(label, "");
    return true;
  }

  // The label a.png.txt is that of a.png.jpg if there is such a photo, and otherwise that of a.png.
  std::string_view stem_of(std::string_view label) const {
    const std::string_view whole = without_extension(label);
    const bool is_stem =
        by_stem_.contains(whole) || (!by_stem_.contains(photo_stem(whole)) && by_last_stem_.contains(last_name(whole)));
    return is_stem ? whole : photo_stem(whole);
  }

  // In a list, a.png is the photo of that name if there is one, and otherwise may be the stem of a.png.jpg.
  static std::string_view listed_stem(const Index& index, std::string_view name) {
    const Pair* pair = find(index, photo_stem(name), name);
    const bool is_photo = pair != nullptr && last_name(pair->photo) == last_name(name);
    return !is_photo && index.contains(name) ? name : photo_stem(name);
  }

  // A file's own name comes first, as renaming a photo and its label leaves the name inside stale.
  void match(std::vector<std::string> labels) {
    bool are_parallel = false;
    for (std::string& label : labels)
      are_parallel |= take(find(by_stem_, stem_of(label), without_extension(label)), label);
    for (std::string& label : labels) {
      if (label.empty()) continue;
      const std::string stem(stem_of(label));
      if (!are_parallel && take(find(by_last_stem_, last_name(stem), ""), label)) continue;
      const std::optional<std::string> named = rules_.photo_named_in(from_.labels / label);
      if (!named || take(find(by_stem_, stem, *named), label)) continue;
      if (const auto [first, end] = by_stem_.equal_range(stem); first != end && std::next(first) != end) {
        refuse("{} could label {} or {}; rename or remove one", (from_.labels / label).string(), first->second->photo,
               std::next(first)->second->photo);
      }
      const std::string folder = stem.substr(0, stem.rfind('/') + 1);
      Pair* pair = find(by_stem_, folder + std::string(last_name(photo_stem(*named))), *named);
      if (pair == nullptr && !are_parallel) pair = find(by_last_stem_, last_name(photo_stem(*named)), *named);
      if (pair != nullptr && pair->label.empty()) {
        by_stem_.emplace(other_stems_.emplace_back(stem), pair);  // A list names it by its label.
      } else if (by_stem_.contains(stem)) {
        refuse("{} is the second label file of its photo; remove one", (from_.labels / label).string());
      } else {
        pair = &add_missing(stem);
      }
      take(pair, label);
    }
  }

  // A line is a photo's stem or its path, and more may follow after a space.
  Pair& find_listed(const std::string& line) {
    for (const std::string_view name :
         {std::string_view(line), std::string_view(line).substr(0, line.find_first_of(" \t"))}) {
      for (const std::string_view ending : path_endings(name)) {
        const std::string_view stem =
            extension_of(ending) == rules_.extension ? stem_of(ending) : listed_stem(by_stem_, ending);
        if (Pair* pair = find(by_stem_, stem, ending)) return *pair;
        if (const auto [first, end] = by_stem_.equal_range(stem); first != end) {
          return *std::max_element(first, end, [](const auto& one, const auto& other) {
                    return one.second->label < other.second->label;
                  })->second;
        }
      }
      if (name.find('/') != std::string::npos) continue;
      if (Pair* pair = find(by_last_stem_, listed_stem(by_last_stem_, name), name)) return *pair;
    }
    return add_missing(last_name(photo_stem(line)));
  }

  bool follow_lists() {
    PartSet present = 0;
    for (const char* folder : {"ImageSets/Main", "ImageSets", "."}) {
      if (present != 0 || !finds_folder(source_, from_.top / folder)) continue;
      for (const Source::Entry& entry : source_.list(from_.top / folder)) {
        if (entry.kind != Source::Kind::kFile || extension_of(entry.name) != ".txt") continue;
        const std::optional<Part> part = part_named(folded(without_extension(entry.name)));
        // It may be the label file of a photo that has this name.
        if (!part || (from_.labels == from_.top && by_stem_.contains(without_extension(entry.name)))) continue;
        const File file = source_.open((from_.top / folder / entry.name).lexically_normal());
        const std::string text = read_text(file, kMostPhotoListBytes);
        list_bytes = std::max<int64_t>(list_bytes, 2 * text.capacity());
        for_each_line(text, [&](int64_t number, std::string_view line) {
          if (line.starts_with('#')) return;
          Pair& pair = find_listed(
              about(fmt::format("{}, line {}", file.path().string(), number), [&] { return portable_path(line); }));
          pair.parts |= bit_of(*part);
          pair.is_listed = true;
          present |= bit_of(*part);
        });
      }
    }
    if (present != 0 && (present & bit_of(Part::kTrain)) == 0) {
      for (Pair& pair : pairs) pair.parts = pair.is_listed ? pair.parts : bit_of(Part::kTrain);
    }
    return present != 0;
  }

  // As images/train beside images/val.
  bool follow_folders() {
    PartSet present = 0;
    for (Pair& pair : pairs) {
      const size_t slash = pair.photo.find('/');
      const std::optional<Part> part =
          slash == std::string::npos ? std::nullopt : part_in_name(pair.photo.substr(0, slash));
      pair.parts = bit_of(part.value_or(Part::kTrain));
      if (part) present |= pair.parts;
    }
    return (present & bit_of(Part::kTrain)) != 0;
  }

  const Source& source_;
  const BoxExport& from_;
  const PairingRules& rules_;
  Index by_stem_;
  Index by_last_stem_;
  std::deque<std::string> other_stems_;
};

}  // namespace

void read_pairs(const ScanRequest& request, const BoxExport& from, const PairingRules& rules, Annotations& into) {
  const Pairing pairing(request.source, from, rules);
  if (pairing.found == 0 && !pairing.pairs.empty()) {
    fail(request.has_checkpoint ? ErrorCode::kUnavailable : ErrorCode::kInvalidArgument,
         "{} has 0 photos, and {} are labelled; export the set with its images", from.photos.string(),
         pairing.pairs.size());
  }
  constexpr int64_t kPerPair = 320;  // With its lookups, and its entries in the folders' listings.
  int64_t bytes = pairing.list_bytes;
  PartSet present = 0;
  for (const Pairing::Pair& pair : pairing.pairs) {
    present |= pair.parts;
    bytes += kPerPair + pair.photo.size() + pair.label.size();
  }
  into.note_reading(bytes);
  const PartSet wanted = wanted_parts(present, request);
  into.has_unread_tests |= (present & ~wanted & bit_of(Part::kTest)) != 0;
  Occurrences unlisted;
  Occurrences unlabelled;
  FilesAhead labels(request.source, std::ssize(pairing.pairs), [&](int64_t index) {
    const Pairing::Pair& pair = pairing.pairs[index];
    return (pair.parts & wanted) == 0 || pair.label.empty() ? fs::path() : from.labels / pair.label;
  });
  for (int64_t index = 0; const Pairing::Pair& pair : pairing.pairs) {
    labels.reach(index++);
    const auto path = [&] { return (from.photos / pair.photo).string(); };
    if (pair.parts == 0 && !pair.label.empty()) unlisted.add(path);
    if ((pair.parts & wanted) == 0) continue;
    if (pair.label.empty() && !rules.keeps_unlabelled && !pair.is_listed) {
      unlabelled.add(path);
      continue;
    }
    const int32_t photo = into.add_photo(path(), pair.parts);
    if (pair.label.empty() || into.photos[photo].file >= 0) continue;
    into.photos[photo].file = into.add_file(from.labels / pair.label, from.format);
    rules.read(from.labels / pair.label, photo);
  }
  unlisted.warn(into.warnings, "labelled photos are left out, as no list of the split has them");
  unlabelled.warn(into.warnings, fmt::format("photos are left out, as they have no {} file", rules.extension));
}

}  // namespace traind
