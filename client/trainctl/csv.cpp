#include "client/trainctl/csv.h"

#include <algorithm>
#include <charconv>

#include "client/trainctl/terminal.h"

namespace traind::trainctl {
namespace {

bool is_negative_number(std::string_view text) {
  if (!text.starts_with('-') || text.find_first_not_of("0123456789.", 1) != std::string_view::npos) return false;
  double number = 0;
  return std::from_chars(text.begin(), text.end(), number).ptr == text.end();
}

// Some spreadsheets first trim white space.
bool would_run(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \n"), text.size()));
  return text.find_first_of("=+-@\t\r") == 0 && !is_negative_number(text);
}

}  // namespace

std::string csv_cell(std::string_view text) {
  std::string cell = would_run(text) ? "'" : "";
  for (size_t end = 0; !text.empty(); text.remove_prefix(std::min(end + 1, text.size()))) {
    end = std::min(text.find_first_of("\"\r"), text.size());
    cell += printable_lines(text.substr(0, end));
    if (end < text.size()) cell += text[end] == '"' ? "\"\"" : "\r";
  }
  // Spreadsheets may also split at semicolons and tabs.
  return cell.find_first_of(",;\"\t\r\n") == std::string::npos ? cell : '"' + cell + '"';
}

}  // namespace traind::trainctl
