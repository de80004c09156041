#include "server/uploads/upload_records.h"

#include <fcntl.h>

#include "proto/json.h"
#include "server/store/state_folder.h"
#include "server/store/upload_owners.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDescription = "upload.json";
constexpr const char* kPages = "pages";

}  // namespace

std::vector<UploadRecord> UploadRecord::all(const fs::path& uploads) {
  std::vector<UploadRecord> records;
  for (const std::string& key : owner_keys(uploads)) {
    for (const fs::path& entry : entries_of(uploads / kUploadOwnersFolder / key)) {
      if (entry.extension() == ".record") records.emplace_back(uploads, key, entry.stem());
    }
  }
  return records;
}

std::vector<std::string> UploadRecord::owner_keys(const fs::path& uploads) {
  std::vector<std::string> keys;
  for (const fs::path& folder : entries_of(uploads / kUploadOwnersFolder)) keys.push_back(folder.filename());
  return keys;
}

std::vector<fs::path> UploadRecord::pages_in(const fs::path& folder) { return entries_of(folder / kPages); }

fs::path UploadRecord::link() const { return uploads_ / kUploadOwnersFolder / key_ / name_; }

std::optional<v1::Upload> UploadRecord::describe() const {
  v1::Upload upload;
  try {
    from_json(File::open(folder() / kDescription, O_RDONLY).read_all(), upload);
  } catch (const Error&) {
    return std::nullopt;
  }
  upload.set_finished(is_finished());
  return upload;
}

void UploadRecord::write(const v1::Upload& description, std::span<const fs::path> pages, const fs::path& draft) const {
  const fs::path fresh = draft / "new";
  fs::create_directories(fresh / kPages);
  const std::string text = to_json(description);
  File file = File::open(fresh / kDescription, O_WRONLY | O_CREAT | O_EXCL, 0600);
  file.write(std::as_bytes(std::span(text)));
  file.sync();
  for (int index = 0; const fs::path& page : pages) {
    fs::create_hard_link(page, fresh / kPages / fmt::format("{:05}", index++));
  }
  fs::create_directories(folder().parent_path());
  if (exists()) fs::rename(folder(), draft / "old");
  fs::rename(fresh, folder());
}

void UploadRecord::finish() const {
  fs::remove(link());
  fs::create_directory_symlink(fs::path("../..") / name_, link());
  sync_folder(link().parent_path());
}

}  // namespace traind
