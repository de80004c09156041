#pragma once

// A way to store a data set is one FormatDef, in a file of its own under formats/.

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/data_cache.h"
#include "engine/data/dataset.h"
#include "engine/data/label_values.h"
#include "engine/data/source.h"
#include "engine/data/volumes/grid.h"

namespace traind {

// What a job asks of one data set. Each format reads the parts that apply to it.
struct ScanRequest {
  const Source& source;
  std::filesystem::path path;
  int threads = 1;

  // The target field that the job's task learns. If it is empty, the data decides, and refuses what could be two kinds.
  std::string_view target;
  // The training set's classes, if this is another set. Its labels are matched with them by name.
  std::vector<std::string> classes;

  // What the model takes and gives. 0 where the data decides.
  int spatial_axes = 2;
  bool takes_rows = false;  // Samples of fewer than two spatial axes then count as images of one row.
  int64_t channels = 0;
  int64_t outputs = 0;
  // One sample of each input of a graph that is fed by name, under the input's own name. A u8 one holds booleans, an
  // extent of 0 is open, and Role::kImage marks the one that can take a photo. Empty for any other model.
  std::vector<Field> inputs;
  // False if the graph has its own loss, so that the set needs only its inputs.
  bool needs_targets = true;
  // Whether to read all integers now, to refuse one that does not fit its input.
  bool checks_integers = false;

  // Whether the job goes on from a checkpoint of its own, so that its samples must keep their numbers.
  bool has_checkpoint = false;
  // Calls its argument with the name of each sample that this checkpoint lists. Those stay samples, even if they are
  // gone or damaged. Null if there is no such list.
  std::function<void(const std::function<void(const std::string&)>&)> for_each_earlier_name;

  // For photos.
  Decoding decoding;
  // For tables. If `root_belongs_to` is another table, `table.root` is that one's, and this one's photos may lie in a
  // folder of their own.
  TableKeys table;
  std::filesystem::path root_belongs_to;
  // For boxes. A set with a split of its own gives its training and validation photos, or if it is only scored, the
  // latter alone. The function calls its argument with each name in `data.validation_list`, which may ask for test
  // photos too. It is null if there is no such list.
  bool is_only_scored = false;
  std::function<void(const std::function<void(std::string_view)>&)> for_each_listed_name;
  // For masks. If neither gives the classes, the set chooses them. It takes those of the job's weights if they fit.
  LabelValues label_values;
  LabelMap labels;
  LabelMap labels_of_weights;
  // Whether this set settles the job's classes, and whether it is refused if its masks are all background.
  bool is_training_set = false;
  bool needs_foreground = false;
  // For volumes.
  Preprocessing preprocessing;
  // For volumes and shards. It is shared by all jobs, and a set that is only planned can do without it.
  DataCache cache;
  // For generated data.
  int64_t samples = 0;
  uint64_t seed = 0;
  // For shards: `data.first_label`, and the job's own folder for their indexes, if it has one.
  std::optional<int32_t> first_label;
  std::filesystem::path own_indexes;
};

// A quick look at a data set, from which a job is drafted. The scan has the last word.
struct Survey {
  // What `data.train` and `data.validation` would be. The second is empty if no such set lies beside the first.
  std::filesystem::path train;
  std::filesystem::path validation;
  // The first sample's extents, if the samples are volumes.
  std::vector<int64_t> extents;
};

// What turns a stored sample into the model's input. It decides which keys of `data` apply, and their defaults.
enum class Preparation {
  kNone,       // Floats, used as they are.
  kResize,     // Pixels, which are cropped, resized and normalised.
  kDecode,     // Image files, which are decoded and then treated as pixels. The data set is a PhotoSet.
  kLetterbox,  // Image files with boxes, which are decoded and fitted into a frame. The data set is a PhotoSet.
  kResample,   // Volumes, which are resampled whole and then cut into patches. The data set is a VolumeSet.
};

struct FormatDef {
  std::string_view name;
  // What `data.train` must be, for messages and the manual.
  std::string_view layout;
  Preparation preparation = Preparation::kNone;
  // The target fields that it can give.
  std::vector<std::string_view> targets;
  // Of its samples. 0 if it can hold images and volumes.
  int spatial_axes = 0;
  // The keys of `data` that it reads beside those of its preparation.
  std::vector<std::string_view> keys;
  // The share that is held out if the job does not say what to validate on.
  double validation_fraction = 0;
  // Whether a built-in model with a new head regresses its values standardised.
  bool standardises_values = false;
  // Whether a set may say which of its samples are for validation and for testing.
  bool may_hold_split = false;
  // Whether it can feed a graph's inputs by name, and whether it can do nothing else.
  bool feeds_by_name = false;
  bool only_feeds_by_name = false;
  // Whether a path may be a glob or a range. No other format is asked about one.
  bool takes_patterns = false;

  // Whether `path` looks like a set in this format, judged by names and a glance. Null if the format reads no files.
  bool (*recognises)(const Source& source, const std::filesystem::path& path) = nullptr;
  // The set in this format that `folder` is or directly holds. Refuses what could be read in two ways. May be null.
  std::optional<Survey> (*survey)(const Source& source, const std::filesystem::path& folder) = nullptr;
  // The path of the validation set that lies among the training files at `path`, or an empty one. May be null.
  std::filesystem::path (*own_validation)(const Source& source, const std::filesystem::path& path) = nullptr;
  // Lists the samples, checks all that can be told without decoding them, and refuses a set that has none.
  std::shared_ptr<const Dataset> (*scan)(const ScanRequest& request) = nullptr;

  bool reads_files() const { return recognises != nullptr; }
  bool letterboxes() const { return preparation == Preparation::kLetterbox; }
  bool decodes() const { return preparation == Preparation::kDecode || letterboxes(); }
  bool resizes() const { return decodes() || preparation == Preparation::kResize; }
  bool resamples() const { return preparation == Preparation::kResample; }
  // Whether the cases of its VolumeSet are images.
  bool has_image_cases() const { return resamples() && spatial_axes == 2; }
  // Whether its files hold the model's inputs exactly, so that they fix the inputs' shape.
  bool holds_inputs() const { return reads_files() && preparation == Preparation::kNone; }

  // Its own keys and its preparation's. One in `augment` is written "augment.crop_scale".
  std::vector<std::string_view> all_keys() const;
  // How the names end, in lower case, of the files that a model trained on this format predicts for.
  std::vector<std::string_view> input_extensions() const;
};

// In the order of the list in CMakeLists.txt.
std::span<const FormatDef* const> all_formats();

// Refuses an unknown name.
const FormatDef& find_format(std::string_view name);

// The format that gives this target field, if no other that reads files does. Otherwise null.
const FormatDef* only_format_with(std::string_view target);

// The first format that recognises `path`. If none does, refuses it and lists the layouts.
const FormatDef& recognise_format(const Source& source, const std::filesystem::path& path);

}  // namespace traind
