#pragma once

#include "engine/data/source.h"

namespace traind {

// The folders that a job may read from. What is checked of a local one is where an opened descriptor really is, so
// neither `..` nor a link, even one swapped in meanwhile, leads outside. Listing refuses a folder that holds a FIFO, a
// device or a link that leaves the roots.
class DataRoots final : public Source {
 public:
  // "upload://NAME/PATH" is PATH in the folder NAME of `uploads`, and cannot leave that folder.
  // Paths in buckets go to `buckets`, which holds them to its own roots. Without it, they are refused.
  explicit DataRoots(const std::vector<std::filesystem::path>& roots, std::filesystem::path uploads = {},
                     std::shared_ptr<const Source> buckets = nullptr);

  // Takes a folder or a file, by its canonical path, out of the roots that hold it. A root inside it stays whole.
  void hide(std::filesystem::path path) { hidden_.push_back(std::move(path)); }

  std::shared_ptr<const Source> share() const override { return std::make_shared<DataRoots>(*this); }
  bool is_remote(const std::filesystem::path& path) const override;
  std::shared_ptr<const void> prefetch(const std::filesystem::path& path, int64_t offset, int64_t bytes) const override;
  int64_t bytes() const override { return buckets_ ? buckets_->bytes() : 0; }
  bool is_folder(const std::filesystem::path& path) const override;
  File open(const std::filesystem::path& path) const override;
  std::unique_ptr<Folder> open_folder(const std::filesystem::path& path) const override;
  void visit(const std::filesystem::path& folder, const std::function<void(Entry)>& take) const override;
  Absence why_absent(const std::filesystem::path& file, const std::filesystem::path& set) const override;

 private:
  const Source& buckets_for(const std::filesystem::path& path) const;
  File locate(const std::filesystem::path& path) const;
  File locate_upload(const std::filesystem::path& uri) const;
  bool is_allowed(const std::filesystem::path& real) const;
  // The names of the hidden files and folders that lie directly in an opened folder.
  std::vector<std::string> hidden_in(const File& folder) const;
  void require_inside(const std::filesystem::path& named, const std::filesystem::path& real) const;

  std::vector<std::filesystem::path> roots_;
  std::vector<std::filesystem::path> hidden_;
  std::filesystem::path uploads_;
  std::shared_ptr<const Source> buckets_;
};

}  // namespace traind
