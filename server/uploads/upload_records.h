#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "traind/v1/job.pb.h"

namespace traind {

// What the uploads' folder says of one owner's upload:
//
//   NAME/                        the files, which all its owners share
//   .owners/KEY/NAME             a link to them, once they have all arrived. The owner's workers see only this folder
//   .owners/KEY/NAME.record/     its description, and hard links to its listing's pages. Modified at each use
class UploadRecord {
 public:
  // By key, and then by name.
  static std::vector<UploadRecord> all(const std::filesystem::path& uploads);
  static std::vector<std::string> owner_keys(const std::filesystem::path& uploads);
  // The pages of a record that lies in `folder`, in order.
  static std::vector<std::filesystem::path> pages_in(const std::filesystem::path& folder);

  UploadRecord(std::filesystem::path uploads, std::string key, std::string name)
      : uploads_(std::move(uploads)), key_(std::move(key)), name_(std::move(name)) {}

  const std::string& key() const { return key_; }
  const std::string& name() const { return name_; }
  std::filesystem::path files() const { return uploads_ / name_; }
  std::filesystem::path link() const;
  std::filesystem::path folder() const { return link() += ".record"; }

  bool exists() const { return std::filesystem::exists(folder()); }
  bool is_finished() const { return std::filesystem::exists(link()); }
  // Nothing if it is gone, or was lost with the power before it was finished.
  std::optional<v1::Upload> describe() const;

  // Makes the record in `draft`, a new folder, and swaps it for any earlier one.
  void write(const v1::Upload& description, std::span<const std::filesystem::path> pages,
             const std::filesystem::path& draft) const;
  // Durably. The files must be in place.
  void finish() const;

 private:
  std::filesystem::path uploads_;
  std::string key_;
  std::string name_;
};

}  // namespace traind
