// An input is a page of an upload's listing. If it is accepted, a real folder must hold it, and its name must not
// depend on where its pages are cut.

#include "base/upload_listing.h"
#include "tests/fuzz/fuzzer.h"

namespace traind {

void fuzz::parse(std::string_view input) {
  namespace fs = std::filesystem;
  std::vector<ListedFile> files;
  Listing listing;
  listing.add_page(input, [&](const ListedFile& file) { files.push_back(file); });
  const std::string name = listing.finish();
  require([&] {
    const fs::path top = folder() / "upload";
    fs::remove_all(top);
    PageCutter cutter(files.size());
    for (const ListedFile& file : files) {
      fs::create_directories((top / file.path).parent_path());
      if (!file.is_folder()) File::open(top / file.path, O_WRONLY | O_CREAT | O_EXCL);
      cutter.add(file);
    }
    Listing again;
    for (const std::string& page : cutter.finish()) again.add_page(page, [](const ListedFile&) {});
    const auto entries = std::distance(fs::recursive_directory_iterator(top), fs::recursive_directory_iterator());
    return again.finish() == name && entries == listing.files() + listing.folders();
  });
}

}  // namespace traind
