#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

// Shell completion. The shells' scripts only pass the words to `trainctl __complete`, and offer files if it prints
// nothing.
namespace traind::trainctl {

// What may follow a command.
struct Syntax {
  // Maps an option, such as "-o", to the name of its value, which is empty for a flag. "a|b|N" offers a and b.
  std::map<std::string, std::string> options;
  // The names of the positional arguments, and whether the last may be repeated.
  std::vector<std::string> arguments;
  bool repeats = false;
};

// Each command's syntax, by the command's name. The empty name stands for trainctl itself.
using Grammar = std::map<std::string, Syntax>;

// Prints what the last of the words may become, one choice a line.
void print_completions(const Grammar& grammar, std::span<const std::string> words);

}  // namespace traind::trainctl
