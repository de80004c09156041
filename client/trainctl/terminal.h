#pragma once

#include <fmt/core.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace traind::trainctl {

// Escapes text for a terminal: control codes, overrides of the text's direction and invalid UTF-8 become \xNN.
std::string printable(std::string_view text);
// Like printable(), but keeps line breaks and tabs.
std::string printable_lines(std::string_view text);

// How many columns printable text takes.
size_t display_width(std::string_view text);
// Shortens printable text to at most `columns`, ending in "..." if it had to.
std::string fit(std::string_view text, size_t columns);

// "45s", "3m05s", "2h03m".
std::string format_duration(double seconds);

// Aligned columns. Any text may be a cell.
class Table {
 public:
  void add(std::vector<std::string> cells);
  // A label and a value that may have several lines. Adds nothing if the value is empty.
  void add_field(std::string label, std::string_view value);
  // Returns the rows added since the last call, so that a long table can be printed in parts. Columns only widen.
  std::string to_string();

 private:
  std::vector<std::vector<std::string>> rows_;
  std::vector<size_t> widths_;
};

// Standard output carries results. Throws if it cannot be written.
void print_result(std::string_view text);

// Standard error carries notes and, on a terminal, one status line below them.

// The status line's room; nothing if there can be no such line.
std::optional<size_t> status_columns();
// Replaces the status line. Empty text removes it.
void print_status(std::string_view text);
void print_note_text(std::string_view text);

template <typename... Args>
void print_note(fmt::format_string<Args...> format, Args&&... args) {
  print_note_text(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace traind::trainctl
