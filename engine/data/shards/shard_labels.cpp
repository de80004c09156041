#include "engine/data/shards/shard_labels.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "base/utf8.h"
#include "engine/data/cells.h"

namespace traind {
namespace {

using Names = std::vector<std::string>;

constexpr int32_t kLeftOut = -1;

std::string_view text_of(const FoundLabel& label) {
  constexpr std::string_view kByteOrderMark = "\uFEFF";
  const std::string_view text = label.stored.text;
  return stripped(text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
}

// Also "3.0", as a table's column of floats has it.
std::optional<int64_t> whole_number_in(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, std::chars_format::fixed);
  if (error != std::errc() || end != text.end() || !(std::abs(number) < 1e15) || number != std::floor(number)) {
    return std::nullopt;
  }
  return static_cast<int64_t>(number);
}

// What could be a measurement, several labels or a missing one is no name.
void check_name(const FoundLabel& label) {
  const std::string_view text = text_of(label);
  if (text.empty() || means_missing(text)) refuse("{} has no label: its label is {:?}", label.place, text);
  if (whole_number_in(text) >= 0) return;
  const auto is_letter = [](unsigned char byte) { return std::isalpha(byte) != 0 || byte >= 0x80; };
  const auto is_control = [](unsigned char byte) { return std::iscntrl(byte) != 0; };
  if (std::ranges::none_of(text, is_letter) || std::ranges::any_of(text, is_control) || parse_number(text) ||
      text.starts_with('[')) {
    refuse("{} has the label {:?}, and a label in a shard is one whole number or one name", label.place, text);
  }
}

Names numerals(int64_t first, int64_t count) {
  Names names;
  for (int64_t index = 0; index < count; ++index) names.push_back(std::to_string(first + index));
  return names;
}

// Such classes stand for outputs that have no names.
bool are_plain_numerals(const Names& classes) { return classes == numerals(0, std::ssize(classes)); }

// Finds a class by its name. Of those that share one, it prefers the one at the label's own position.
class ClassFinder {
 public:
  explicit ClassFinder(const Names& classes) : classes_(classes) {
    for (int32_t index = 0; index < std::ssize(classes); ++index) by_name_.emplace(classes[index], index);
  }

  std::optional<int32_t> find(const std::string& name, int64_t position = -1) const {
    if (position >= 0 && position < std::ssize(classes_) && classes_[position] == name) return position;
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  const Names& classes_;
  std::map<std::string_view, int32_t> by_name_;
};

[[noreturn]] void refuse_class(const FoundLabel& label, const std::string& name, const Names& classes) {
  refuse("{} has the class {:?}, which the training set lacks; its nearest is {:?}", label.place, name,
         nearest(name, classes));
}

ShardClasses classes_of_names(std::span<const FoundLabel> labels, const ScanRequest& request) {
  if (request.first_label && request.is_training_set) {
    refuse("data.first_label is for labels that are numbers, and those of {} are names; remove it",
           request.path.string());
  }
  ShardClasses classes{request.classes};
  if (classes.names.empty()) {
    std::set<std::string> names;
    for (const FoundLabel& label : labels) names.insert(escaped_utf8(text_of(label)));
    if (std::ssize(names) > kMaxClasses) refuse("there are {} classes, and the limit is {}", names.size(), kMaxClasses);
    classes.names.assign(names.begin(), names.end());
  }
  const ClassFinder finder(classes.names);
  for (const FoundLabel& label : labels) {
    check_name(label);
    const std::string name = escaped_utf8(text_of(label));
    const std::optional<int32_t> found = finder.find(name);
    if (!found) refuse_class(label, name, classes.names);
    classes.of_label.push_back(*found);
  }
  return classes;
}

// Labels that are all whole numbers.
class Numbering {
 public:
  Numbering(std::span<const FoundLabel> labels, const LabelFacts& facts, const ScanRequest& request)
      : labels_(labels), facts_(facts), request_(request) {
    for (const FoundLabel& label : labels) {
      const int64_t number = numbers_.emplace_back(*whole_number_in(text_of(label)));
      if (number < -1 || number >= kMaxClasses) {
        refuse("{} has the label {}, and classes are numbered from 0 to {}", label.place, number, kMaxClasses - 1);
      }
      by_number_.emplace(number, &label);
    }
    leave_out_unlabelled();
    find_first();
    name_classes();
  }

  ShardClasses settle() && {
    request_.classes.empty() ? keep_own_classes() : match_classes();
    return std::move(result_);
  }

 private:
  int64_t lowest() const { return by_number_.begin()->first; }
  int64_t highest() const { return by_number_.rbegin()->first; }
  const std::string& place_of(int64_t number) const { return by_number_.at(number)->place; }
  bool may_count_from_one() const { return !request_.first_label && lowest() > 0; }
  bool has_names_in_samples() const { return !by_number_.begin()->second->stored.name.empty(); }

  void leave_out_unlabelled() {
    if (!by_number_.contains(-1) || (request_.first_label == -1 && !facts_.list.first)) return;
    if (by_number_.size() == 1) {
      refuse("{} has no labels: all are -1, as in a test split whose labels are kept secret", request_.path.string());
    }
    if (!request_.first_label && !facts_.marks_unlabelled) {
      refuse(
          "{} has the label -1, which may be a class or may stand for no label; set data.first_label to -1 for the "
          "first, or to 0 to leave such samples out",
          place_of(-1));
    }
    int64_t samples = 0;
    for (size_t index = 0; index < labels_.size(); ++index)
      samples += numbers_[index] == -1 ? labels_[index].samples : 0;
    result_.warnings.push_back(fmt::format("{} samples of {} have the label -1, such as {}, and are left out", samples,
                                           request_.path.string(), place_of(-1)));
    by_number_.erase(-1);
  }

  [[noreturn]] void refuse_two_starts(std::string_view first_class) const {
    refuse(
        "no sample of {} has the label 0, so {} may have the label 1, or may have no samples; set data.first_label to "
        "1 "
        "for the first, or to 0 for the second",
        request_.path.string(), first_class);
  }

  void find_first() {
    const ClassList& list = facts_.list;
    const bool follows_imagenet = facts_.field == kImagenetLabel;
    if (list.first && !has_names_in_samples()) {
      if (request_.is_training_set && request_.first_label && *request_.first_label != *list.first) {
        refuse("data.first_label is {}, and {} counts from {}; remove it", *request_.first_label, list.file.string(),
               *list.first);
      }
      first_ = *list.first;
    } else if (may_count_from_one() && !list.names.empty() && !has_names_in_samples()) {
      if (request_.classes.empty() || follows_imagenet) refuse_two_starts("the first name in " + list.file.string());
    } else {
      first_ = request_.first_label.value_or(may_count_from_one() && follows_imagenet ? 1 : 0);
    }
    if (lowest() < first_)
      refuse("{} has the label {}, and the first class has {}", place_of(lowest()), lowest(), first_);
  }

  // Whether counting from 1 would make the labels fit so many classes.
  bool may_be_shifted(int64_t count) const {
    return may_count_from_one() && first_ == 0 && highest() == count && !facts_.list.first;
  }

  [[noreturn]] void refuse_beyond(int64_t count, std::string_view whose) const {
    refuse("{} has the label {}, and {} {} classes, from {} to {}{}", place_of(highest()), highest(), whose, count,
           first_, first_ + count - 1,
           may_be_shifted(count) ? "; if the labels are counted from 1, set data.first_label to 1" : "");
  }

  void name_classes() {
    has_names_ = has_names_in_samples() || (!facts_.list.names.empty() && !are_plain_numerals(facts_.list.names));
    own_ = numerals(first_, highest() - first_ + 1);
    if (!has_names_in_samples()) {
      if (facts_.list.names.empty()) return;
      if (own_.size() > facts_.list.names.size()) {
        refuse_beyond(std::ssize(facts_.list.names), facts_.list.file.string() + " has");
      }
      own_ = facts_.list.names;
      return;
    }
    for (size_t index = 0; index < labels_.size(); ++index) {
      if (!by_number_.contains(numbers_[index])) continue;
      const FoundLabel& first = *by_number_.at(numbers_[index]);
      if (labels_[index].stored.name != first.stored.name) {
        refuse("the label {} is called {:?} in {} and {:?} in {}, so the shards do not number their classes alike",
               numbers_[index], first.stored.name, first.place, labels_[index].stored.name, labels_[index].place);
      }
      if (!first.stored.name.empty()) own_[numbers_[index] - first_] = escaped_utf8(first.stored.name);
    }
  }

  template <typename ClassOf>
  void assign(ClassOf class_of) {
    for (const int64_t number : numbers_) {
      result_.of_label.push_back(by_number_.contains(number) ? static_cast<int32_t>(class_of(number)) : kLeftOut);
    }
  }

  void keep_own_classes() {
    if (request_.outputs > 1 && may_be_shifted(request_.outputs)) refuse_beyond(request_.outputs, "the model has");
    assign([&](int64_t number) { return number - first_; });
    if (const size_t empty = own_.size() - by_number_.size(); empty > 0) {
      int64_t example = first_;
      while (by_number_.contains(example)) ++example;
      result_.warnings.push_back(fmt::format("{} has no sample of {} of its {} classes, such as {:?}{}",
                                             request_.path.string(), empty, own_.size(), own_[example - first_],
                                             example == 0 && !has_names_ && may_count_from_one() && !facts_.list.first
                                                 ? "; if its labels are counted from 1, set data.first_label to 1"
                                                 : ""));
    }
    result_.names = std::move(own_);
  }

  void match_classes() {
    result_.names = request_.classes;
    has_names_ ? match_names() : match_numbers();
  }

  void match_names() {
    const Names& classes = request_.classes;
    const ClassFinder finder(classes);
    const auto find = [&](int64_t number) { return finder.find(own_[number - first_], number - first_); };
    // Outputs without names are matched by position, unless they may be one more, with a first that is no class.
    if (are_plain_numerals(classes) && (first_ == 0 || own_.size() == classes.size()) &&
        std::ranges::none_of(by_number_, [&](const auto& label) { return find(label.first).has_value(); })) {
      return match_positions();
    }
    assign([&](int64_t number) {
      const std::optional<int32_t> found = find(number);
      if (!found) refuse_class(*by_number_.at(number), own_[number - first_], classes);
      return *found;
    });
  }

  void match_numbers() {
    const Names& classes = request_.classes;
    std::map<int64_t, int32_t> by_name;
    for (int32_t index = 0; index < std::ssize(classes); ++index) {
      if (const std::optional<int64_t> number = whole_number_in(classes[index])) by_name.emplace(*number, index);
    }
    const bool are_numerals = are_plain_numerals(classes);
    const auto is_a_name = [&](const auto& label) { return by_name.contains(label.first); };
    if (!are_numerals && (by_name.size() == classes.size() || std::ranges::all_of(by_number_, is_a_name))) {
      return assign([&](int64_t number) {
        if (!by_name.contains(number)) refuse_class(*by_number_.at(number), std::to_string(number), classes);
        return by_name.at(number);
      });
    }
    if (first_ == 1 && !request_.first_label && highest() != std::ssize(classes)) refuse_two_starts("the first class");
    if (!are_numerals) {
      result_.warnings.push_back(
          fmt::format("the labels of {} have no names, so they are taken to count the job's classes, from {} for {:?}",
                      request_.path.string(), first_, classes.front()));
    }
    match_positions();
  }

  // The model may have outputs beyond the highest label that it was trained on.
  void match_positions() {
    const int64_t known = std::ssize(request_.classes);
    const bool are_numerals = are_plain_numerals(request_.classes);
    const int64_t count = are_numerals ? std::max(known, request_.outputs) : known;
    if (highest() - first_ >= count) refuse_beyond(count, "the job has");
    if (highest() - first_ >= known) result_.names = numerals(0, highest() - first_ + 1);
    assign([&](int64_t number) { return number - first_; });
  }

  std::span<const FoundLabel> labels_;
  const LabelFacts& facts_;
  const ScanRequest& request_;
  // For each of the labels.
  std::vector<int64_t> numbers_;
  // Without those that are left out.
  std::map<int64_t, const FoundLabel*> by_number_;
  // The label of the first class.
  int64_t first_ = 0;
  // The set's own classes, and whether they are more than numerals.
  Names own_;
  bool has_names_ = false;
  ShardClasses result_;
};

}  // namespace

ShardClasses settle_classes(std::span<const FoundLabel> labels, const LabelFacts& facts, const ScanRequest& request) {
  const auto is_number = [](const FoundLabel& label) { return whole_number_in(text_of(label)).has_value(); };
  if (std::ranges::all_of(labels, is_number)) return Numbering(labels, facts, request).settle();
  for (const FoundLabel& label : labels) {
    if (!is_number(label)) check_name(label);
  }
  return classes_of_names(labels, request);
}

}  // namespace traind
