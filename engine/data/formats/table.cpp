// A CSV or TSV file with a row for each photo. Its other columns give the photo a class, tags or values, and feed a
// graph's further inputs. The samples are in the order of their names, so neither the order of the rows nor the way in
// which the file was saved matters.

#include <fmt/format.h>

#include <algorithm>

#include "base/bucket_uri.h"
#include "base/error.h"
#include "base/utf8.h"
#include "engine/data/photo_files.h"
#include "engine/data/table_rows.h"
#include "engine/data/table_survey.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Photo = TableRows::Photo;

class Table final : public PhotoFiles {
 public:
  Table(const ScanRequest& request, const PhotoSheet& sheet)
      : PhotoFiles(request.source, sheet.finder().folder()), rows_(request, sheet, info_) {
    scan_photos(request, sheet);
    info_.schema = {{*info_.schema.find(fields::kImage)}};
    rows_.finish(request, sheet, info_);
    info_.table.image_column = sheet.names()[sheet.image_column()];
    info_.table.root = folder();
  }

  std::string name(int64_t index) const override { return rows_.name(index); }
  std::optional<uint64_t> group_of(int64_t index) const override { return rows_.group_of(index); }
  int32_t class_of(int64_t index) const override { return rows_.class_of(index); }
  std::vector<int32_t> tags_of(int64_t index) const override { return rows_.tags_of(index); }
  void read_targets(int64_t index, const Sample& sample) const override { rows_.read(index, sample); }
  std::optional<uint32_t> hash_targets(int64_t chunk) const override { return rows_.hash_row(chunk); }
  PhotoTraits traits(int64_t index) const override { return rows_.listing().photos[index].traits; }

  // A list may name a photo as the table does.
  std::optional<std::string> resolve_name(std::string_view written) const override {
    std::string wanted(written);
    std::ranges::replace(wanted, '\\', '/');
    if (has_photo_extension(wanted)) return wanted;
    wanted += '.';
    const auto name_of = [&](const Photo& photo) { return std::string_view(rows_.listing().name_of(photo)); };
    auto photo = std::ranges::lower_bound(rows_.listing().photos, wanted, {}, name_of);
    for (; photo != rows_.listing().photos.end() && name_of(*photo).starts_with(wanted); ++photo) {
      if (name_of(*photo).rfind('.') + 1 == wanted.size()) return rows_.listing().name_of(*photo);
    }
    return std::nullopt;
  }

 private:
  int64_t listing_bytes() const override { return rows_.bytes() + key_bytes(); }

  fs::path common_folder() const override {
    const std::string first = name(0);
    const std::string last = rows_.listing().name_of(rows_.listing().photos.back());
    const std::string_view shared(first.begin(), std::ranges::mismatch(first, last).in1);
    const size_t slash = shared.rfind('/');
    return slash == std::string_view::npos ? folder() : joined_path(folder(), shared.substr(0, slash));
  }

  void scan_photos(const ScanRequest& request, const PhotoSheet& sheet) {
    std::vector<Photo>& photos = rows_.listing().photos;
    Damage damage;
    try {
      damage = read_headers(std::ssize(photos), request, [&](int64_t index, const Image::Header& header) {
        photos[index].traits = PhotoTraits::of(header);
      });
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnavailable) refuse_first_missing(sheet);
      throw;
    }
    leave_out(
        std::move(damage), [&](int64_t index) { return photos[index].stays; },
        [&](int64_t from, int64_t to) { photos[to] = photos[from]; });
    photos.resize(info_.samples);
  }

  // A missing photo is not skipped, as its row may hold a mistake that the user must hear of.
  File open_listed(int64_t index) const override {
    return rows_.listing().photos[index].stays ? open(index) : source()->open(path_of(index));
  }

  // The threads of the scan may have met a later one first.
  void refuse_first_missing(const PhotoSheet& sheet) {
    std::ranges::sort(rows_.listing().photos, {}, &Photo::row);
    for (int64_t index = 0; index < std::ssize(rows_.listing().photos); ++index) {
      if (rows_.listing().photos[index].stays) continue;
      try {
        source()->open(path_of(index));
      } catch (const Error& error) {
        const std::string place = sheet.place(rows_.listing().photos[index].row, sheet.image_column());
        if (error.code() == ErrorCode::kNotFound) {
          refuse("{}: there is no photo {}; {}", place, escaped_utf8(path_of(index).native()),
                 advice_on_missing(index, sheet.has_photos()));
        }
        const bool is_denied = error.code() == ErrorCode::kPermissionDenied;
        fail(is_denied ? error.code() : ErrorCode::kInvalidArgument, "{}: {}{}", place, error.what(),
             is_denied ? ". Without a daemon, trainctl also allows the folder in data.root" : "");
      }
    }
  }

  std::string advice_on_missing(int64_t index, bool has_others) const {
    if (valid_utf8(name(index)) != name(index)) return "its name is not UTF-8, so save the table as CSV in UTF-8";
    if (name(index).find(":/") != std::string::npos && !is_bucket_uri(name(index))) {
      return "it is a URL or a path on another computer, so write the path from the table's folder or from data.root";
    }
    std::string advice =
        has_others ? "correct the row, or remove it" : "set data.root to the folder where its path starts";
    const fs::path path = path_of(index);
    try {
      source()->visit(path.parent_path(), [&, wanted = folded(path.filename().native())](const Source::Entry& entry) {
        if (entry.name == path.filename()) return;
        if (folded(entry.name) == wanted)
          advice = fmt::format("there is {:?}, which differs in case or in how its accents are encoded", entry.name);
      });
    } catch (const Error&) {
      return advice;  // Its folder is missing too.
    }
    return advice;
  }

  TableRows rows_;
};

std::shared_ptr<const Dataset> scan(const ScanRequest& request) {
  return scan_table(request, [&](const PhotoSheet& sheet) { return std::make_shared<Table>(request, sheet); });
}

}  // namespace

const FormatDef& table_format() {
  static const FormatDef format{
      .name = "table",
      .layout = "a CSV or TSV file with a header, and a row for each photo",
      .preparation = Preparation::kDecode,
      .targets = {fields::kLabel, fields::kTags, fields::kValues},
      .spatial_axes = 2,
      .keys = {"image_column", "input_columns", "target_columns", "root", "label_separator", "group_column"},
      .validation_fraction = 0.1,
      .standardises_values = true,
      .may_hold_split = true,
      .feeds_by_name = true,
      .recognises = [](const Source& source,
                       const fs::path& path) { return has_table_extension(path) && !source.is_folder(path); },
      .survey = survey_tables,
      .scan = scan,
  };
  return format;
}

}  // namespace traind
