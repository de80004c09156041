// YOLO's label files. A row is a class and then fractions of the photo's sides: a box's centre and size, or an outline.

#include <cmath>

#include "base/error.h"
#include "engine/data/boxes/pairing.h"
#include "engine/data/boxes/photo_paths.h"
#include "engine/data/boxes/readers.h"
#include "engine/data/remote_scan.h"
#include "engine/data/text_file.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// No fraction is as large, even of a box that lies partly outside its photo.
constexpr double kLeastPixels = 2;

std::vector<double> numbers_in(std::string_view row) {
  row = row.substr(0, row.find('#'));
  // A comma is a decimal mark only in a row that has spaces between its numbers, and no points.
  const bool has_decimal_commas = row.find('.') == std::string_view::npos && row.find(", ") == std::string_view::npos &&
                                  stripped(row).find_first_of(" \t") != std::string_view::npos;
  const std::string_view separators = has_decimal_commas ? " \t" : " \t,";
  std::vector<double> numbers;
  for (size_t start = 0; (start = row.find_first_not_of(separators)) != std::string_view::npos;) {
    row.remove_prefix(start);
    const std::string_view word = row.substr(0, row.find_first_of(separators));
    const std::optional<double> number = parse_coordinate(word);
    if (!number) refuse("{:?} is no number; a row is a class's index, x, y, width and height", word.substr(0, 40));
    numbers.push_back(*number);
    row.remove_prefix(word.size());
  }
  return numbers;
}

// Each keypoint is x, y and its visibility: 0, 1 or 2. An outline has an even count, and no 2.
bool are_keypoints(std::span<const double> numbers) {
  if (numbers.empty() || numbers.size() % 3 != 0) return false;
  bool is_no_outline = numbers.size() % 2 != 0;
  for (size_t index = 2; index < numbers.size(); index += 3) {
    if (numbers[index] != 0 && numbers[index] != 1 && numbers[index] != 2) return false;
    is_no_outline = is_no_outline || numbers[index] == 2;
  }
  return is_no_outline;
}

// A detector's confidence may follow a box or an outline.
Rectangle area_of(std::span<const double> numbers, int64_t keypoint_numbers) {
  if (numbers.size() < 4)
    refuse("it has {} numbers, and a row needs a class, x, y, width and height", numbers.size() + 1);
  if ((keypoint_numbers > 0 && std::ssize(numbers) >= 4 + keypoint_numbers) || are_keypoints(numbers.subspan(4))) {
    numbers = numbers.first(4);
  }
  for (const double number : numbers.first(numbers.size() / 2 * 2)) {
    if (std::abs(number) < kLeastPixels) continue;
    refuse("{} looks like pixels, and YOLO's rows hold fractions from 0 to 1; divide by the photo's width and height",
           number);
  }
  if (numbers.size() % 2 != 0 && (numbers.back() < 0 || numbers.back() > 1)) {
    refuse("it ends in {}, which is no confidence; write a turned box as its four corners", numbers.back());
  }
  if (numbers.size() < 6) return {numbers[0] - numbers[2] / 2, numbers[1] - numbers[3] / 2, numbers[2], numbers[3]};
  std::array<double, 2> least{numbers[0], numbers[1]};
  std::array<double, 2> most = least;
  for (size_t index = 2; index < numbers.size() / 2 * 2; ++index) {
    least[index % 2] = std::min(least[index % 2], numbers[index]);
    most[index % 2] = std::max(most[index % 2], numbers[index]);
  }
  return {least[0], least[1], most[0] - least[0], most[1] - least[1]};
}

class RowReader {
 public:
  RowReader(const Source& source, const YoloClasses& classes, Annotations& into)
      : source_(source), classes_(classes), into_(into) {
    for (const auto& [index, name] : classes.names) categories_.emplace(index, into.add_category(name, index));
  }

  void read(const fs::path& path, int32_t photo) {
    const std::string text = read_text(source_.open(path), kMostLabelBytes);
    into_.note_file(12 * std::ssize(text));  // With a row's numbers.
    for_each_line(text, [&](int64_t line, std::string_view row) {
      try {
        const std::vector<double> numbers = numbers_in(row);
        if (numbers.empty()) return;
        const Rectangle area = area_of(std::span(numbers).subspan(1), classes_.keypoint_numbers);
        into_.boxes.push_back({{area, category_of(numbers.front())}, photo, static_cast<uint32_t>(line)});
      } catch (const Error& error) {
        refuse("{}, line {}: {}", path.string(), line, error.what());
      }
    });
  }

 private:
  int32_t category_of(double number) {
    if (number < 0 || number > INT32_MAX || number != std::floor(number)) {
      refuse("it starts with {}, where a class's index belongs", number);
    }
    const auto index = static_cast<int32_t>(number);
    if (const auto known = categories_.find(index); known != categories_.end()) return known->second;
    if (!classes_.names.empty()) {
      refuse("the class {} has no name in {}, whose classes go from {} to {}", index, classes_.file.string(),
             classes_.names.begin()->first, classes_.names.rbegin()->first);
    }
    return categories_[index] = into_.add_category(std::to_string(index), index);
  }

  const Source& source_;
  const YoloClasses& classes_;
  Annotations& into_;
  std::map<int32_t, int32_t> categories_;
};

void read_listed(const ScanRequest& request, const BoxExport& from, RowReader& reader, Annotations& into) {
  const std::string text = read_text(request.source.open(from.photos), kMostPhotoListBytes);
  std::vector<std::string> paths;
  about(from.photos.native(), [&] {
    for_each_line(text, [&](int64_t /*number*/, std::string_view line) {
      if (!line.starts_with('#')) paths.push_back(portable_path(line));
    });
    locate_photos(request, {{from.photos.parent_path()}, {from.top}, {from.top / "images"}}, paths);
  });
  constexpr int64_t kPerPath = 160;
  into.note_reading(4 * text.capacity() + kPerPath * paths.size());
  std::map<fs::path, fs::path> label_folders;
  const auto label_of = [&](int64_t index) {
    const fs::path own = paths[index];
    const auto [labels, is_new] = label_folders.try_emplace(own.parent_path());
    if (is_new) labels->second = labels_for(request.source, own.parent_path());
    return labels->second / own.filename().replace_extension(".txt");
  };
  FilesAhead labels(request.source, std::ssize(paths), label_of);
  for (int64_t index = 0; index < std::ssize(paths); ++index) {
    labels.reach(index);
    const fs::path label = label_of(index);
    const int32_t photo = into.add_photo(std::move(paths[index]), bit_of(*from.part));
    if (into.photos[photo].file >= 0 || !finds_file(request.source, label)) continue;
    into.photos[photo].file = into.add_file(label, AnnotationFormat::kYolo);
    reader.read(label, photo);
  }
}

}  // namespace

void read_yolo(const ScanRequest& request, const BoxExport& from, const YoloClasses& classes, Annotations& into) {
  RowReader reader(request.source, classes, into);
  if (from.labels.empty()) return read_listed(request, from, reader, into);
  const auto photo_named_in = [&](const fs::path& path) {
    return starts_with_row(request.source, path) ? std::optional<std::string>("") : std::nullopt;
  };
  read_pairs(request, from,
             {.extension = ".txt",
              .keeps_unlabelled = true,
              .photo_named_in = photo_named_in,
              .read = std::bind_front(&RowReader::read, &reader)},
             into);
}

}  // namespace traind
