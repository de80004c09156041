#include "engine/data/shards/index_builder.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>

#include "base/error.h"
#include "engine/data/cells.h"
#include "engine/data/row_converter.h"
#include "engine/data/shards/shard_labels.h"

namespace traind {
namespace {

constexpr auto kLabelWords = std::to_array<std::string_view>({"label", "class", "cls", "target", "category"});

class BorrowedBytes final : public FileContents {
 public:
  explicit BorrowedBytes(std::string_view bytes) : bytes_(bytes) {}

  int64_t size() const override { return std::ssize(bytes_); }
  uint64_t version() const override { return 0; }
  void read_at(int64_t offset, std::span<std::byte> into) const override {
    std::memcpy(into.data(), bytes_.data() + offset, into.size());
  }

 private:
  std::string_view bytes_;
};

const SampleField* find_field(std::span<const SampleField> fields, std::string_view name) {
  const auto found = std::ranges::find(fields, name, &SampleField::name);
  return found == fields.end() ? nullptr : &*found;
}

// The labels of the objects in a photo are not the photo's.
bool is_named_as_label(const SampleField& field) {
  const std::vector<std::string> words = words_in(field.name);
  const auto is_label = [](const std::string& word) { return std::ranges::count(kLabelWords, word) > 0; };
  const auto is_of_objects = [](const std::string& word) { return is_among(word, "object objects bbox box boxes"); };
  return std::ranges::any_of(words, is_label) && std::ranges::none_of(words, is_of_objects);
}

// The field that names the class whose number is in `label`, as "label_name" does for "label". Empty if there is none.
std::string name_field_of(std::span<const SampleField> fields, const std::string& label) {
  std::vector<std::string> names;
  if (label == kImagenetLabel) names = {"image/class/synset", "image/class/text"};
  const bool is_id = label.ends_with("_id") || label.ends_with("_idx");
  const std::string stem = is_id ? label.substr(0, label.rfind('_')) : label;
  names.insert(names.end(), {stem + "_name", stem + "_text"});
  const auto found = std::ranges::find_if(names, [&](const std::string& name) { return find_field(fields, name); });
  return found == names.end() ? "" : *found;
}

std::string listed(std::span<const SampleField> fields) {
  constexpr size_t kMostShown = 16;
  std::string names;
  for (const SampleField& field : fields.first(std::min(fields.size(), kMostShown))) {
    names += fmt::format("{}{:?}", names.empty() ? "" : ", ", field.name);
  }
  return fields.empty() ? "nothing" : names;
}

}  // namespace

bool may_hold_label(std::string_view name, const IndexOptions& options) {
  if (!options.label_field.empty() && (name.ends_with(options.label_field) || options.label_field.ends_with(name))) {
    return true;
  }
  const auto lower = [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); };
  const auto is_in_name = [&](std::string_view word) { return !std::ranges::search(name, word, {}, lower).empty(); };
  return std::ranges::any_of(kLabelWords, is_in_name);
}

File file_over(std::string_view bytes) { return {std::make_shared<BorrowedBytes>(bytes), "the photo"}; }

std::optional<std::string> describe_photo(std::string_view photo, const IndexOptions& options, ShardSample& sample) {
  sample.photo_bytes = photo.size();
  sample.photo_hash = hash_of(file_over(photo));
  const std::optional<SkippedFile> skipped = damage_in({}, [&] {
    const Image::Header header = open_image(file_over(photo))->header();
    if (!options.drops_alpha) RowConverter::check(header, {});
    sample.traits = PhotoTraits::of(header);
    sample.decoder_kib = (header.buffer_bytes + 1023) / 1024;
  });
  return skipped ? std::optional(skipped->reason) : std::nullopt;
}

void IndexBuilder::set_key(ShardSample& sample, std::string_view key) {
  if (index_.keys.size() > INT32_MAX) refuse("its keys take over 2 GiB, which is the limit; write smaller shards");
  sample.key_start = index_.keys.size();
  sample.key_bytes = key.size();
  index_.keys += key;
}

// WebDataset's "cls" and the ImageNet tools' feature are the label by convention. Any other must be the only candidate.
void IndexBuilder::choose_fields(std::span<const SampleField> fields, std::string_view place) {
  std::string& chosen = index_.label_field = options_.label_field;
  for (const std::string_view usual : {kWebDatasetLabel, kImagenetLabel}) {
    if (chosen.empty() && find_field(fields, usual) != nullptr) chosen = usual;
  }
  if (chosen.empty()) {
    std::vector<SampleField> candidates;
    std::ranges::copy_if(fields, std::back_inserter(candidates), is_named_as_label);
    const auto drop_name_of = [&](size_t label) {
      if (candidates.size() != 2 || name_field_of(candidates, candidates[label].name).empty()) return;
      candidates.erase(candidates.begin() + (1 - label));
    };
    drop_name_of(0);
    drop_name_of(1);
    if (candidates.size() > 1) {
      refuse("{} has several labels, {}; choose one with data.target_columns", place, listed(candidates));
    }
    if (candidates.empty() && fields.empty() && index_.kind == ShardKind::kTar) {
      refuse(
          "{} has no label, which would be in a .cls or .json member with the same key; if this is an archive of class "
          "folders, unpack it, or send it with `trainctl upload`",
          place);
    }
    if (candidates.empty()) {
      refuse("{} has no label, unless it is one of {}; name it in data.target_columns", place, listed(fields));
    }
    chosen = candidates.front().name;
  }
  name_field_ = name_field_of(fields, chosen);
}

void IndexBuilder::add(ShardSample sample, std::span<const SampleField> fields, std::string_view place) {
  if (index_.label_field.empty()) choose_fields(fields, place);
  const SampleField* field = find_field(fields, index_.label_field);
  if (field == nullptr) {
    refuse("{} has no label {:?}; beside its photo it has {}", place, index_.label_field, listed(fields));
  }
  if (!field->value) {
    refuse("{} has a list or a long text as its {:?}, and a sample of a shard has one class", place, field->name);
  }
  StoredLabel label{*field->value};
  if (const SampleField* name = name_field_.empty() ? nullptr : find_field(fields, name_field_)) {
    label.name = name->value.value_or("");
  }
  const auto [entry, is_new] = numbers_.try_emplace(label, index_.labels.size());
  if (is_new) index_.labels.push_back(std::move(label));
  sample.label = entry->second;
  index_.samples.push_back(sample);
}

void IndexBuilder::add_damaged(const ShardSample& sample, std::string reason) {
  index_.samples.push_back(sample);
  index_.damage.emplace(sample.offset, std::move(reason));
}

ShardIndex IndexBuilder::finish() && {
  index_.samples.shrink_to_fit();
  index_.keys.shrink_to_fit();
  return std::move(index_);
}

}  // namespace traind
