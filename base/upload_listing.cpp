#include "base/upload_listing.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kMaxPathBytes = 1024;
constexpr size_t kMaxNameBytes = 255;
constexpr int kMaxDepth = 32;
constexpr size_t kShownBytes = 200;

std::string entry_of(const ListedFile& file) {
  return fmt::format("{} {} {}{}", file.sha256, file.bytes, file.path, '\0');
}

ListedFile parse_entry(std::string_view entry) {
  const size_t first = entry.find(' ');
  const size_t second = first == kNone ? kNone : entry.find(' ', first + 1);
  const auto bytes = second == kNone ? std::nullopt : parse_count(entry.substr(first + 1, second - first - 1));
  if (!bytes) refuse("the listing's entry {:?} is not \"SHA256 BYTES PATH\"", entry.substr(0, kShownBytes));
  return {std::string(entry.substr(second + 1)), std::string(entry.substr(0, first)), *bytes};
}

}  // namespace

void check_upload_path(std::string_view path) {
  if (path.size() > kMaxPathBytes) {
    refuse("the path {:?}... has {} bytes, and the limit is {}", path.substr(0, kShownBytes), path.size(),
           kMaxPathBytes);
  }
  if (std::ranges::count(path, '/') > kMaxDepth) refuse("{:?} lies over {} folders deep", path, kMaxDepth);
  for (size_t start = 0, end = 0; start <= path.size(); start = end + 1) {
    end = std::min(path.find('/', start), path.size());
    const std::string_view name = path.substr(start, end - start);
    if (name.empty() || name == "." || name == ".." || name.find('\0') != kNone) {
      refuse(R"({:?} is no plain path inside the folder, as "x.npy" and "train/x.npy" are)", path);
    }
    if (name.size() > kMaxNameBytes) refuse("{:?} has a name of over {} bytes", path, kMaxNameBytes);
  }
}

void check_upload_size(int64_t files, int64_t bytes) {
  if (files <= kMaxListedFiles && bytes <= kMaxListedBytes) return;
  refuse("an upload has at most {} files, as many folders, and {}; put the data under a data root or in a bucket",
         kMaxListedFiles, format_bytes(kMaxListedBytes));
}

void Listing::add(const ListedFile& file) {
  static const std::string of_nothing = Sha256::of("");
  const std::string& path = file.path;
  check_upload_path(std::string_view(path).substr(0, path.size() - (file.is_folder() ? 1 : 0)));
  if (!Sha256::is_digest(file.sha256)) refuse("{:?} is listed without a SHA-256 in lowercase hex", path);
  if ((file.bytes == 0) != (file.sha256 == of_nothing) || (file.is_folder() && file.bytes != 0)) {
    refuse("{:?} is listed with a size that its SHA-256 or its kind rules out", path);
  }

  auto unshared = path.begin();
  if (!prefixes_.empty()) {
    const std::string& last = prefixes_.back();
    if (path == last) refuse("{:?} is there twice", path);
    if (path < last) refuse("the listing is not sorted: {:?} comes after {:?}", path, last);
    unshared = std::ranges::mismatch(path, last).in1;
  }
  while (!prefixes_.empty() && !path.starts_with(prefixes_.back())) prefixes_.pop_back();
  if (!prefixes_.empty()) {
    const std::string& prefix = prefixes_.back();
    if (prefix.ends_with('/')) refuse("{:?} is listed as an empty folder, and holds {:?}", prefix, path);
    if (path[prefix.size()] == '/') refuse("{:?} is both a file and a folder", prefix);
  }
  prefixes_.push_back(path);

  folders_ += static_cast<int>(std::count(unshared, path.end(), '/'));
  files_ += file.is_folder() ? 0 : 1;
  bytes_ += std::min(file.bytes, kMaxListedBytes + 1);
  check_upload_size(std::max(files_, folders_), bytes_);
  hash_.add(entry_of(file));
}

void Listing::add_page(std::string_view page, const std::function<void(const ListedFile&)>& take) {
  if (!page.ends_with('\0')) refuse("a page of the listing does not end in an entry's zero byte");
  while (!page.empty()) {
    const size_t end = page.find('\0');
    const ListedFile file = parse_entry(page.substr(0, end));
    add(file);
    take(file);
    page.remove_prefix(end + 1);
  }
}

std::string Listing::finish() {
  if (files_ == 0) refuse("the upload has no files");
  return hash_.finish().substr(0, 32);
}

// With about as many pages as a page has entries, a changed page and the list of pages cost the least together.
PageCutter::PageCutter(size_t entries) : mask_((1U << (std::bit_width(entries) / 2)) - 1) {}

void PageCutter::add(const ListedFile& file) {
  const std::string entry = entry_of(file);
  if (!is_page_open_ || pages_.back().size() + entry.size() > kMaxListingPageBytes) pages_.emplace_back();
  pages_.back() += entry;
  is_page_open_ = (std::stoul(Sha256::of(file.path).substr(0, 8), nullptr, 16) & mask_) != 0;
}

}  // namespace traind
