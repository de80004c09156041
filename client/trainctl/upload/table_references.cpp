#include <csv.h>
#include <fcntl.h>

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "client/trainctl/upload/names.h"
#include "client/trainctl/upload/references.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;
using Row = std::vector<std::string>;

constexpr int64_t kBlockBytes = 64 << 10;
constexpr size_t kRowsTried = 64;
constexpr size_t kMostColumnsTried = 32;

bool is_utf16(std::string_view text) { return text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"); }

// `take` returns whether it wants more rows. A table of numbers may be long, so it is read in blocks.
void for_each_row(const fs::path& path, char separator, const std::function<bool(const Row&)>& take) {
  struct Parser {
    Parser(const Parser&) = delete;
    Parser() { csv_init(&state, 0); }
    ~Parser() { csv_free(&state); }
    csv_parser state{};
    std::vector<Row> rows{1};
  } parser;
  csv_set_delim(&parser.state, separator);
  csv_set_space_func(&parser.state, [](unsigned char letter) { return letter == ' ' ? 1 : 0; });
  const auto add_cell = [](void* cell, size_t size, void* into) {
    static_cast<Parser*>(into)->rows.back().emplace_back(static_cast<const char*>(cell), size);
  };
  const auto end_row = [](int /*terminator*/, void* into) { static_cast<Parser*>(into)->rows.emplace_back(); };

  const File file = File::open(path, O_RDONLY);
  std::string block;
  for (int64_t offset = 0, end = file.size(); offset < end; offset += kBlockBytes) {
    block.resize(std::min(kBlockBytes, end - offset));
    file.read_at(offset, std::as_writable_bytes(std::span(block)));
    if (offset == 0 && is_utf16(block)) {
      block = read_text_file(path);
      end = 0;
    }
    csv_parse(&parser.state, block.data(), block.size(), add_cell, end_row, &parser);
    if (offset + kBlockBytes >= end) csv_fini(&parser.state, add_cell, end_row, &parser);
    if (!std::all_of(parser.rows.begin(), parser.rows.end() - 1, take)) return;
    parser.rows.erase(parser.rows.begin(), parser.rows.end() - 1);
  }
}

// The first cells of each column that could name photos. A column of classes repeats its values.
std::map<size_t, Row> examples_by_column(const fs::path& file, char separator, bool with_extensions) {
  std::map<size_t, Row> columns;
  size_t rows = 0;
  for_each_row(file, separator, [&](const Row& row) {
    for (size_t column = 0; column < row.size(); ++column) {
      if (row[column].empty() || is_photo(row[column]) != with_extensions) continue;
      if (Row& cells = columns[column]; std::ranges::count(cells, row[column]) == 0) cells.push_back(row[column]);
    }
    return ++rows < kRowsTried;
  });
  std::erase_if(columns, [&](const auto& column) { return !with_extensions && 4 * column.second.size() < rows; });
  while (columns.size() > kMostColumnsTried) columns.erase(std::prev(columns.end()));
  return columns;
}

std::vector<PhotoSearch::Tier> places_for(const fs::path& own, const PhotoRoots& roots) {
  if (roots.are_certain) return {[=] { return roots.folders; }};
  const auto first = [=] {
    Folders folders{own};
    for (const fs::path& root : roots.folders) {
      for (const Folders& more : {inner_folders({own}), twins_of(root)}) {
        folders.insert(folders.end(), more.begin(), more.end());
      }
    }
    return folders;
  };
  const auto beside = [=] {
    Folders folders = inner_folders({own.parent_path()});
    std::erase_if(folders, std::not_fn(is_named_for_photos));
    return folders;
  };
  return {first, [=] { return inner_folders({own}); }, [=] { return inner_folders(inner_folders({own})); },
          [=] { return Folders{own.parent_path()}; }, beside};
}

}  // namespace

// A wrong separator gives cells that name nothing.
Folders select_photos_of_table(const fs::path& file, const PhotoRoots& roots, Selection& selection) {
  PhotoSearch search(PhotoSearch::Kind::kTable);
  const std::vector<PhotoSearch::Tier> tiers = places_for(file.parent_path(), roots);
  for (const bool with_extensions : {true, false}) {
    for (const char separator : {',', '\t', ';', '|'}) {
      std::map<size_t, Folders> chosen;
      for (const auto& [column, examples] : examples_by_column(file, separator, with_extensions)) {
        if (Folders folders = search.choose(tiers, examples); !folders.empty()) chosen[column] = std::move(folders);
      }
      if (chosen.empty()) continue;
      for_each_row(file, separator, [&](const Row& row) {
        for (const auto& [column, folders] : chosen) {
          if (column < row.size()) search.select(folders, row[column], selection);
        }
        return true;
      });
      return chosen.begin()->second;
    }
  }
  return {};
}

std::string read_text_file(const fs::path& path) {
  std::string text = File::open(path, O_RDONLY).read_all();
  if (is_utf16(text)) return about(path.native(), [&] { return decoded(std::move(text), "UTF-16"); });
  return text.starts_with("\uFEFF") ? text.substr(3) : text;
}

}  // namespace traind::trainctl
