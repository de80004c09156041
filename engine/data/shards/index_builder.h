#pragma once

// What the readers of tar files and of TFRecord files share.

#include <optional>
#include <span>

#include "engine/data/shards/shard_index.h"

namespace traind {

// A longer text is no label.
inline constexpr int64_t kMaxLabelBytes = 1024;

// Something small that a sample holds beside its photo: a member, a key of its JSON, or a feature.
struct SampleField {
  std::string name;
  // Empty for a list of several values.
  std::optional<std::string> value;
};

// Whether a field with this in its name could be chosen as the label, or as the name of its class.
bool may_hold_label(std::string_view name, const IndexOptions& options);

// Fills in what `sample` says of its photo's content. Gives the reason if the photo cannot be read.
std::optional<std::string> describe_photo(std::string_view photo, const IndexOptions& options, ShardSample& sample);

// A file that reads these bytes, which must outlive it.
File file_over(std::string_view bytes);

class IndexBuilder {
 public:
  IndexBuilder(ShardKind kind, const IndexOptions& options) : options_(options), index_{.kind = kind} {}

  // Gives a sample of a tar file its key.
  void set_key(ShardSample& sample, std::string_view key);
  // The first call chooses the label's field for the whole shard. `place` names the sample in a refusal.
  void add(ShardSample sample, std::span<const SampleField> fields, std::string_view place);
  void add_damaged(const ShardSample& sample, std::string reason);

  ShardIndex finish() &&;

 private:
  void choose_fields(std::span<const SampleField> fields, std::string_view place);

  const IndexOptions& options_;
  ShardIndex index_;
  std::string name_field_;
  std::map<StoredLabel, int32_t> numbers_;
};

}  // namespace traind
