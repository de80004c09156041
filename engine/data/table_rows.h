#pragma once

#include "engine/data/input_columns.h"
#include "engine/data/table_listing.h"
#include "engine/data/target_columns.h"

namespace traind {

// What a table's rows say of its samples, whether or not those have photos. Photos are in the order of their names, and
// other samples in that of their rows. The functions that take an index are those of a Dataset.
class TableRows {
 public:
  using Photo = TableListing::Photo;

  // Reads the sheet, and gives `info` its classes, warnings and keys.
  TableRows(const ScanRequest& request, const PhotoSheet& sheet, DatasetInfo& info);
  // Once the listing is final: adds the fields and the split to `info`, whose schema has only the image, if any.
  void finish(const ScanRequest& request, const PhotoSheet& sheet, DatasetInfo& info);

  TableListing& listing() { return listing_; }
  const TableListing& listing() const { return listing_; }
  // With what the scan has freed, which the heap may keep.
  int64_t bytes() const { return listing_.bytes() + scan_bytes_; }

  std::string name(int64_t index) const { return listing_.name_of(listing_.photos[index]); }
  std::optional<uint64_t> group_of(int64_t index) const { return listing_.group_of(listing_.photos[index]); }
  int32_t class_of(int64_t index) const;
  std::vector<int32_t> tags_of(int64_t index) const;
  // Fills the inputs and the target, as far as the sample has them.
  void read(int64_t index, const Sample& sample) const;
  uint64_t hash_inputs(int64_t index) const;
  // Of the targets and the inputs.
  uint32_t hash_row(int64_t index) const;

 private:
  struct Contents {
    std::vector<ColumnSummary> columns;
    int64_t rows = 0;
    int64_t name_bytes = 0;
  };

  Part part_of(const PhotoSheet& sheet, const PhotoSheet::Row& row) const;
  Contents summarise(const PhotoSheet& sheet) const;
  void read_rows(const PhotoSheet& sheet, const InputColumns& inputs, const std::optional<TargetColumns>& targets,
                 std::optional<size_t> group, LabelNames& labels);
  void assign_classes(const ScanRequest& request, const TargetColumns& targets, const LabelNames& labels,
                      DatasetInfo& info);
  void keep_earlier(const ScanRequest& request);
  void merge_repeats(bool hold_labels);
  void record_split(const PhotoSheet& sheet, const SplitColumn& split, DatasetInfo& info) const;

  TableListing listing_;
  std::optional<SplitColumn> split_;
  std::vector<Field> inputs_;
  // Empty if the request needs no targets.
  std::string_view target_;
  int64_t test_rows_ = 0;
  int64_t scan_bytes_ = 0;
};

// Opens the request's table, gives it to `make`, and puts its path before any refusal.
std::shared_ptr<const Dataset> scan_table(const ScanRequest& request,
                                          const std::function<std::shared_ptr<const Dataset>(const PhotoSheet&)>& make);

}  // namespace traind
