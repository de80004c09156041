// A table without photos, whose columns feed a graph's inputs. A sample is named after its row.

#include "engine/data/table_rows.h"
#include "engine/data/table_survey.h"

namespace traind {
namespace {

class Numbers final : public Dataset {
 public:
  Numbers(const ScanRequest& request, const PhotoSheet& sheet) : rows_(request, sheet, info_) {
    info_.samples = std::ssize(rows_.listing().photos);
    rows_.finish(request, sheet, info_);
    // The rows are held in memory, so only a checkpoint can find them changed, by hash_targets().
    fingerprints().reset(info_.samples);
    for (int64_t index = 0; index < info_.samples; ++index)
      fingerprints().set(index, {{.bytes = 1}, rows_.hash_inputs(index)});
  }

  std::string name(int64_t index) const override { return rows_.name(index); }
  std::optional<uint64_t> group_of(int64_t index) const override { return rows_.group_of(index); }
  int32_t class_of(int64_t index) const override { return rows_.class_of(index); }
  std::vector<int32_t> tags_of(int64_t index) const override { return rows_.tags_of(index); }
  void read_targets(int64_t index, const Sample& sample) const override { rows_.read(index, sample); }
  std::optional<uint32_t> hash_targets(int64_t chunk) const override { return rows_.hash_row(chunk); }
  uint64_t hash_chunk(int64_t chunk) const override { return rows_.hash_inputs(chunk); }
  uint64_t copy_key(int64_t index, Effort /*effort*/) const override { return rows_.hash_inputs(index); }

  std::unique_ptr<SampleReader> reader(const Transform& /*transform*/) const override {
    return std::make_unique<Reader>(rows_);
  }
  int64_t bytes() const override { return rows_.bytes(); }
  int64_t reader_bytes(const Transform& /*transform*/, int /*readers*/) const override { return 0; }

 private:
  class Reader final : public SampleReader {
   public:
    explicit Reader(const TableRows& rows) : rows_(rows) {}

    std::optional<SkippedFile> read(int64_t index, Random& /*random*/, const Sample& sample) override {
      rows_.read(index, sample);
      return std::nullopt;
    }

   private:
    const TableRows& rows_;
  };

  TableRows rows_;
};

std::shared_ptr<const Dataset> scan(const ScanRequest& request) {
  return scan_table(request, [&](const PhotoSheet& sheet) { return std::make_shared<Numbers>(request, sheet); });
}

}  // namespace

const FormatDef& numbers_format() {
  static const FormatDef format{
      .name = "numbers",
      .layout = "a CSV or TSV file without photos, whose columns feed a graph's inputs",
      .targets = {fields::kLabel, fields::kTags, fields::kValues},
      .keys = {"input_columns", "target_columns", "label_separator", "group_column"},
      .validation_fraction = 0.1,
      .may_hold_split = true,
      .feeds_by_name = true,
      .only_feeds_by_name = true,
      .recognises =
          [](const Source& source, const std::filesystem::path& path) {
            return has_table_extension(path) && !source.is_folder(path);
          },
      .scan = scan,
  };
  return format;
}

}  // namespace traind
