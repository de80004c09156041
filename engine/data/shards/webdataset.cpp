#include "engine/data/shards/webdataset.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <tuple>
#include <unordered_set>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/shards/index_builder.h"
#include "engine/data/shards/json_fields.h"
#include "engine/data/shards/shard_labels.h"
#include "engine/data/shards/tar.h"

namespace traind {
namespace {

constexpr int64_t kMaxJsonBytes = 16 << 20;
constexpr size_t kMaxJsonFields = 256;
// Of the first members, all fields are kept, so that a refusal can say which there are.
constexpr size_t kMembersKeptWhole = 16;
constexpr std::string_view kJson = ".json";

struct Member {
  enum class Kind { kPhoto, kJson, kText };

  // What follows its key and the dot after that.
  std::string_view extension() const { return std::string_view(name).substr(key.size() + 1); }

  std::string name;
  Kind kind = Kind::kText;
  ShardSample sample;
  // Why a photo cannot be read, or a clause that says so of a JSON. Empty if it can be.
  std::string damage;
  // A text is one field without a name.
  std::vector<SampleField> fields;
  std::string_view key;
  // How many earlier members have its name.
  int32_t repeat = 0;
};

using Group = std::span<const Member* const>;

size_t start_of_file_name(std::string_view name) { return name.rfind('/') + 1; }

bool ends_in(std::string_view name, std::string_view extension) {
  return !extension.empty() && name.size() > extension.size() && name.ends_with(extension) &&
         name[name.size() - extension.size() - 1] == '.';
}

// "cls.txt" is "cls".
std::string_view without_txt(std::string_view name) {
  return name.ends_with(".txt") ? name.substr(0, name.size() - 4) : name;
}

// macOS adds "._NAME" for each file, and WebDataset keeps "__NAME__" for what is no sample.
bool is_ignored(std::string_view name) {
  const std::string_view file = name.substr(start_of_file_name(name));
  const std::string_view top = name.substr(0, name.find('/'));
  return file.starts_with('.') || file.find('.') == std::string_view::npos || top == "__MACOSX" ||
         (top.starts_with("__") && top.ends_with("__"));
}

void read_json(std::string_view text, const IndexOptions& options, bool keeps_all, Member& member) {
  const bool is_json = for_each_json_field(text, [&](SampleField field) {
    const bool is_wanted = field.name.empty() || may_hold_label(field.name, options);
    if (member.fields.size() < (is_wanted ? kMaxJsonFields : (keeps_all ? kMaxJsonFields / 2 : 0))) {
      member.fields.push_back(std::move(field));
    }
  });
  if (is_json) return;
  member.fields.clear();
  member.damage = fmt::format(", whose {:?} is not JSON,", member.name);
}

// Empty for a member that is of no use.
std::optional<Member> read_member(const TarMember& stored, ShardStream& stream, const IndexOptions& options,
                                  bool keeps_all) {
  const std::string_view name = stored.name;
  if (is_ignored(name)) return std::nullopt;
  const std::string_view extension = name.substr(name.find('.', start_of_file_name(name)) + 1);
  const bool is_photo = has_photo_extension(name) || ends_in(name, options.photo_field);
  const bool is_json = name.ends_with(kJson);
  const bool is_needed = is_photo || is_json || may_hold_label(without_txt(extension), options);
  if (is_needed && stored.is_indirect) {
    refuse("{:?} is a link or a sparse file; write the shard with tar's --dereference and --hard-dereference", name);
  }
  if (!is_needed && (!keeps_all || stored.is_indirect)) return std::nullopt;

  Member member{.name = stored.name, .sample = {.offset = stored.offset, .bytes = kTarBlockBytes}};
  if (is_photo) {
    if (stored.bytes > kMaxSampleBytes) {
      refuse("{:?} has {}, and the limit is {}", name, format_bytes(stored.bytes), format_bytes(kMaxSampleBytes));
    }
    member.kind = Member::Kind::kPhoto;
    member.sample.photo_start = kTarBlockBytes;
    member.sample.bytes += stored.bytes;
    member.damage = describe_photo(stream.take(stored.bytes), options, member.sample).value_or("");
  } else if (is_json) {
    member.kind = Member::Kind::kJson;
    if (stored.bytes <= kMaxJsonBytes) read_json(stream.take(stored.bytes), options, keeps_all, member);
  } else {
    member.fields.emplace_back();
    if (stored.bytes <= kMaxLabelBytes) member.fields.front().value = stream.take(stored.bytes);
  }
  return member;
}

std::string_view without_last_extension(std::string_view name) { return name.substr(0, name.rfind('.')); }

// The names before the last extension that both a photo and a label have, and that have dots of their own.
std::unordered_set<std::string_view> dotted_keys(const std::deque<Member>& members, const IndexOptions& options) {
  std::unordered_set<std::string_view> of_photos;
  for (const Member& member : members) {
    const std::string_view stem = without_last_extension(member.name);
    if (member.kind == Member::Kind::kPhoto && stem.find('.', start_of_file_name(stem)) != std::string_view::npos) {
      of_photos.insert(stem);
    }
  }
  const auto is_label = [&](std::string_view name) { return may_hold_label(name, options); };
  std::unordered_set<std::string_view> keys;
  for (const Member& member : members) {
    const std::string_view name = options.label_field == "txt" ? member.name : without_txt(member.name);
    const std::string_view stem = without_last_extension(name);
    if (member.kind == Member::Kind::kPhoto || stem == name || !of_photos.contains(stem)) continue;
    if (member.kind == Member::Kind::kJson ? std::ranges::any_of(member.fields, is_label, &SampleField::name)
                                           : is_label(name.substr(stem.size() + 1))) {
      keys.insert(stem);
    }
  }
  return keys;
}

// Gives the members their keys, and sorts them so that those of a sample are together.
std::vector<const Member*> sort_by_sample(std::deque<Member>& members, const IndexOptions& options) {
  const std::unordered_set<std::string_view> dotted = dotted_keys(members, options);
  std::vector<Member*> by_name;
  for (Member& member : members) {
    const size_t first_dot = member.name.find('.', start_of_file_name(member.name));
    member.key = without_last_extension(member.name);
    while (member.key.size() > first_dot && !dotted.contains(member.key)) {
      member.key = without_last_extension(member.key);
    }
    by_name.push_back(&member);
  }
  std::ranges::stable_sort(by_name, {}, &Member::name);
  for (size_t i = 1; i < by_name.size(); ++i) {
    if (by_name[i]->name == by_name[i - 1]->name) by_name[i]->repeat = by_name[i - 1]->repeat + 1;
  }
  // A member of its own goes before a JSON's key of the same name.
  std::ranges::stable_sort(by_name, {}, [](const Member* member) {
    return std::tuple(member->key, member->repeat, member->kind == Member::Kind::kJson);
  });
  return {by_name.begin(), by_name.end()};
}

// "jpg" goes before "seg.png". Null if the sample has none.
const Member* choose_photo(Group group, const IndexOptions& options) {
  std::vector<const Member*> photos;
  std::ranges::copy_if(group, std::back_inserter(photos),
                       [](const Member* member) { return member->kind == Member::Kind::kPhoto; });
  if (photos.empty()) return nullptr;
  const auto keep_if_any = [&](const auto& keeps) {
    if (std::ranges::any_of(photos, keeps)) std::erase_if(photos, std::not_fn(keeps));
  };
  if (!options.photo_field.empty()) {
    const auto is_chosen = [&](const Member* member) { return ends_in(member->name, options.photo_field); };
    keep_if_any(is_chosen);
    if (!is_chosen(photos.front())) {
      refuse("{:?} has no member {:?}, which data.image_column names", photos.front()->key, options.photo_field);
    }
  }
  keep_if_any([](const Member* member) { return member->extension().find('.') == std::string_view::npos; });
  if (photos.size() > 1) {
    refuse("{:?} and {:?} have one key; give each a label of its own, or choose one with data.image_column, as in {:?}",
           photos[0]->name, photos[1]->name, photos[0]->extension());
  }
  return photos.front();
}

// "meta.json" gives "meta.label", and plain "json" gives "label", also for a text that is a lone value.
std::vector<SampleField> fields_of(Group group) {
  std::vector<SampleField> fields;
  for (const Member* member : group) {
    const std::string_view extension = member->extension();
    for (SampleField field : member->fields) {
      if (member->kind == Member::Kind::kText) {
        field.name = without_txt(extension);
      } else if (extension.ends_with(kJson)) {
        field.name =
            fmt::format("{}{}{}", without_last_extension(extension), field.name.empty() ? "" : ".", field.name);
      } else if (field.name.empty()) {
        field.name = "label";
      }
      fields.push_back(std::move(field));
    }
  }
  return fields;
}

struct Found {
  // The photo, or a label that has none.
  const Member* lead;
  Group group;
};

std::vector<Found> find_samples(Group sorted, const IndexOptions& options) {
  std::vector<Found> samples;
  while (!sorted.empty()) {
    const Member& first = *sorted.front();
    const auto is_other = [&](const Member* other) { return other->key != first.key || other->repeat != first.repeat; };
    const Group group(sorted.begin(), std::ranges::find_if(sorted, is_other));
    sorted = sorted.subspan(group.size());
    if (const Member* photo = choose_photo(group, options)) {
      samples.push_back({photo, group});
      continue;
    }
    // A README or a file of statistics is no sample.
    const auto is_label = [&](const std::string& name) {
      return name == kWebDatasetLabel || name == "label" || name == options.label_field;
    };
    if (!std::ranges::any_of(fields_of(group), is_label, &SampleField::name)) continue;
    if (first.repeat > 0) refuse("{:?} comes more often than its photo, so it is not clear which counts", first.name);
    samples.push_back({&first, group});
  }
  std::ranges::sort(samples, {}, [](const Found& found) { return found.lead->sample.offset; });
  return samples;
}

}  // namespace

ShardIndex index_webdataset(ShardStream& stream, const IndexOptions& options) {
  std::deque<Member> members;
  for_each_tar_member(stream, [&](const TarMember& stored) {
    std::optional<Member> member = read_member(stored, stream, options, members.size() < kMembersKeptWhole);
    if (member) members.push_back(std::move(*member));
  });

  const std::vector<const Member*> sorted = sort_by_sample(members, options);
  IndexBuilder builder(ShardKind::kTar, options);
  for (const auto& [lead, group] : find_samples(sorted, options)) {
    ShardSample sample = lead->sample;
    // A key that comes again gets a number, after a dot, as few keys have one.
    builder.set_key(sample, lead->repeat == 0 ? lead->key : fmt::format("{}.#{}", lead->key, lead->repeat + 1));
    if (lead->kind != Member::Kind::kPhoto || !lead->damage.empty()) {
      builder.add_damaged(sample, lead->kind == Member::Kind::kPhoto ? lead->damage : "it has a label and no photo");
      continue;
    }
    const auto broken = std::ranges::find_if(
        group, [&](const Member* other) { return other->kind == Member::Kind::kJson && !other->damage.empty(); });
    builder.add(sample, fields_of(group),
                fmt::format("{:?}{}", lead->name, broken == group.end() ? "" : (*broken)->damage));
  }
  return std::move(builder).finish();
}

}  // namespace traind
