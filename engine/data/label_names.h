#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace traind {

// Turns labels that people typed in the rows of a list into classes. Spellings that differ only in case, in spaces or
// in a final full stop are one class, and so are 1 and 1.0. The order of the rows makes no difference.
class LabelNames {
 public:
  struct Classes {
    std::vector<std::string> names;
    // Each spelling's class, by the number that `add` gave it.
    std::vector<int32_t> by_spelling;
    std::vector<std::string> warnings;
  };

  // One label that seems to be several.
  struct List {
    int64_t row;
    std::string text;
    char separator;
  };

  // Gives the spelling's number. Refuses one that is not UTF-8, or that stands for a missing value.
  uint32_t add(std::string_view spelling, int64_t row);

  // The classes of a training set, sorted: as numbers, if all are. Each has its commonest spelling.
  // Labels as short as "a" and "A" may well be two classes. They are kept apart if `trusts_case`, and else refused.
  Classes find_classes(bool trusts_case) const;
  // Matches the labels with classes that are known, and refuses one that is not among them.
  Classes match_classes(const std::vector<std::string>& known) const;

  // A label that one of `separators` splits into parts which all occur in other labels too. Those that are also in
  // `weak` join the words of many a name, so their parts must be whole labels.
  std::optional<List> find_list(std::string_view separators, std::string_view weak) const;

  int64_t bytes() const;

 private:
  struct Spelling {
    std::string text;
    int64_t first_row;
    int64_t count = 0;
  };

  std::unordered_map<std::string, uint32_t> numbers_;
  std::vector<Spelling> spellings_;
};

// The same for all the spellings of one label.
std::string label_key(std::string_view label);

// The parts between the separators, without the spaces around them and without empty ones. A list as Python or JSON
// writes it, such as ['sun', 'sea'], loses its brackets and quotes.
std::vector<std::string_view> split_labels(std::string_view cell, std::string_view separator);

}  // namespace traind
