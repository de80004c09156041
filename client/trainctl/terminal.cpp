#include "client/trainctl/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <clocale>
#include <cmath>
#include <cstdio>
#include <cwchar>
#include <utility>

#include "base/environment.h"
#include "base/error.h"

namespace traind::trainctl {
namespace {

constexpr std::string_view kClearLine = "\r\x1b[K";

bool is_direction_override(wchar_t code) {
  return (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
}

// Calls visit(bytes, columns) for each character. The columns are negative for one that is not to be shown.
template <typename Visit>
void for_each_character(std::string_view text, const Visit& visit) {
  static const locale_t kUtf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t previous = uselocale(kUtf8);
  while (!text.empty()) {
    wchar_t code = 0;
    std::mbstate_t state{};
    const auto length = static_cast<ssize_t>(std::mbrtowc(&code, text.data(), text.size(), &state));
    const std::string_view bytes = text.substr(0, std::max<ssize_t>(length, 1));
    visit(bytes, length <= 0 || is_direction_override(code) ? -1 : wcwidth(code));
    text.remove_prefix(bytes.size());
  }
  uselocale(previous);
}

std::string escape(std::string_view text, std::string_view kept) {
  std::string escaped;
  for_each_character(text, [&](std::string_view bytes, int columns) {
    if (columns >= 0 || kept.find(bytes) != std::string_view::npos) {
      escaped += bytes;
    } else {
      for (const unsigned char byte : bytes) escaped += fmt::format("\\x{:02x}", byte);
    }
  });
  return escaped;
}

bool write_all(std::FILE* stream, std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
}

bool is_status_shown = false;

}  // namespace

std::string printable(std::string_view text) { return escape(text, ""); }

std::string printable_lines(std::string_view text) { return escape(text, "\n\t"); }

size_t display_width(std::string_view text) {
  size_t width = 0;
  for_each_character(text, [&](std::string_view, int columns) { width += columns; });
  return width;
}

std::string fit(std::string_view text, size_t columns) {
  if (display_width(text) <= columns) return std::string(text);
  const std::string ellipsis(std::min<size_t>(columns, 3), '.');
  std::string start;
  size_t width = ellipsis.size();
  for_each_character(text, [&](std::string_view bytes, int character_columns) {
    width += character_columns;
    if (width <= columns) start += bytes;
  });
  return start + ellipsis;
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

void Table::add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = printable(cell);
  rows_.push_back(std::move(cells));
}

void Table::add_field(std::string label, std::string_view value) {
  while (!value.empty()) {
    const std::string_view line = value.substr(0, value.find('\n'));
    add({std::exchange(label, ""), std::string(line)});
    value.remove_prefix(std::min(value.size(), line.size() + 1));
  }
}

std::string Table::to_string() {
  for (const auto& row : rows_) {
    widths_.resize(std::max(widths_.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths_[i] = std::max(widths_[i], display_width(row[i]));
  }
  std::string text;
  for (const auto& row : std::exchange(rows_, {})) {
    for (size_t i = 0; i < row.size(); ++i) text.append(row[i]).append(widths_[i] - display_width(row[i]) + 2, ' ');
    text.erase(text.find_last_not_of(' ') + 1) += '\n';
  }
  return text;
}

void print_result(std::string_view text) {
  print_status("");
  if (!write_all(stdout, text)) {
    fail(ErrorCode::kInternal, "cannot write to standard output: {}", std::generic_category().message(errno));
  }
}

std::optional<size_t> status_columns() {
  winsize size{};
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || environment_variable("TERM") == "dumb") return std::nullopt;
  // Writing into the last column makes some terminals wrap.
  return (size.ws_col > 0 ? size.ws_col : 80) - 1;
}

void print_status(std::string_view text) {
  if (text.empty() && !is_status_shown) return;
  is_status_shown = !text.empty();
  write_all(stderr, fmt::format("{}{}", kClearLine, text));
}

void print_note_text(std::string_view text) {
  print_status("");
  write_all(stderr, printable_lines(text) + '\n');
}

}  // namespace traind::trainctl
