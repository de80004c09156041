#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

// Completion in shells. Their scripts only hand the words to `trainctl __complete`, and offer files if it prints none.
namespace traind::trainctl {

// What may follow a command.
struct Syntax {
  // By name, such as "-o": what its value is called, or nothing for a flag. "a|b|N" offers a and b.
  std::map<std::string, std::string> options;
  // What its arguments are called, and whether the last may be repeated.
  std::vector<std::string> arguments;
  bool repeats = false;
};

// By the command's name. That of trainctl itself is empty.
using Grammar = std::map<std::string, Syntax>;

// Prints what the last of the words may become, one choice a line.
void print_completions(const Grammar& grammar, std::span<const std::string> words);

}  // namespace traind::trainctl
