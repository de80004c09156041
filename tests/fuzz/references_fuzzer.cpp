// An input is read as each kind of file that --upload follows. Whatever it names, no secret may be selected.

#include "client/trainctl/upload/references.h"

#include "tests/fuzz/fuzzer.h"

namespace traind {

void fuzz::parse(std::string_view input) {
  using namespace trainctl;
  // Each leads into the scratch folder at the most, so no other file of this machine is looked at.
  std::string text(input);
  std::erase(text, '/');
  std::erase(text, '\\');
  constexpr const char* kSet = "a/b/c/set";
  std::filesystem::create_directories(folder() / kSet / "images");
  const auto put = [&](const char* name, std::string_view contents) {
    return file_of(fmt::format("{}/{}", kSet, name).c_str(), contents).path();
  };
  for (const char* name : {"images/1.jpg", "images/1.txt", "weights", ".env", "images/.2.jpg"}) put(name, "1");
  Selection selection(/*hidden_links=*/false);
  select_photos_of_table(put("list.csv", text), {}, selection);
  select_photos_of_coco(put("list.json", text), {}, selection);
  select_parts_of_yolo(put("data.yaml", text), selection);
  select_external_data(put("model.onnx", text), selection);
  const std::vector<std::string> paths = selection.paths();
  if (paths.empty()) refuse("it names nothing");
  for (const std::string& path : paths) {
    require(
        [&] { return path.starts_with(folder().native()) && path.find("/.", folder().native().size()) == path.npos; });
  }
}

}  // namespace traind
