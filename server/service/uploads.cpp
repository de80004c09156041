#include "server/service/uploads.h"

#include <fcntl.h>

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/text.h"
#include "proto/uploads.h"

namespace traind {
namespace {

// With this, the task that lists all the files fits in one message.
constexpr size_t kMaxPathBytes = 2048;
constexpr size_t kEndingBytes = 32;

// The end of a name, which tells its format, with nothing that means something in a path.
std::string safe_ending(const std::string& name) {
  std::string ending = name.substr(name.size() - std::min(name.size(), kEndingBytes));
  std::ranges::replace_if(ending, [](unsigned char byte) { return std::isalnum(byte) == 0 && byte != '.'; }, '_');
  return ending;
}

}  // namespace

void Uploads::begin(const std::string& name) {
  if (name.size() > kMaxPathBytes)
    refuse("a file's path has {} bytes, and the limit is {}", name.size(), kMaxPathBytes);
  if (std::ssize(inputs_) == kMaxUploads)
    refuse("a call takes at most {} files; send the rest in another", kMaxUploads);
  internal::Input& input = inputs_.emplace_back();
  input.set_name(name);
  input.set_file(folder_ / fmt::format("input-{}-{}", inputs_.size(), safe_ending(name)));
  input.set_mask_file(folder_ / fmt::format("mask-{}-{}", inputs_.size(), safe_ending(name)));
  input.set_overlay_file(folder_ / fmt::format("overlay-{}", inputs_.size()));
  input.set_sums_file(folder_ / fmt::format("sums-{}", inputs_.size()));
  file_ = File::open(input.file(), O_WRONLY | O_CREAT | O_EXCL, 0600);
  bytes_ = 0;
}

void Uploads::add(const v1::FilePart& part) {
  if (part.offset() > kMaxUploadBytes - std::ssize(part.data())) {
    refuse("{:?} is larger than {}, which is the limit", part.path(), format_bytes(kMaxUploadBytes));
  }
  if (part.offset() == 0) {
    begin(part.path());
  } else if (inputs_.empty() || part.path() != inputs_.back().name() || part.offset() != bytes_) {
    refuse("the part of {:?} at byte {} does not follow on from the one before", part.path(), part.offset());
  }
  file_.write(std::as_bytes(std::span(part.data())));
  bytes_ += std::ssize(part.data());
}

}  // namespace traind
