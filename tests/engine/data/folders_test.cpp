#include <fmt/format.h>
#include <sys/stat.h>

#include "tests/engine/data/fixture.h"

namespace traind {
namespace {

class Folders : public Data {
 protected:
  // Opens a new set that has a photo in each of these folders. Gives its classes, or else the refusal.
  std::string outcome(const std::vector<std::string>& folders) {
    fs::remove_all(root / "set");
    for (const std::string& folder : folders) write_photos(root / "set" / folder, 1);
    try {
      return fmt::to_string(fmt::join(open_image_folder(roots, root / "set")->info().classes, " "));
    } catch (const Error& error) {
      return error.what();
    }
  }
};

TEST_F(Folders, OneAboveTheTrainingSetIsRefusedWithTheFolderToUse) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases{
      {{"train/a", "train/b", "val/a"}, "set/train instead"},
      {{"Training/a", "Training/b", "Testing/a", "figures"}, "set/Training instead"},
      {{"train/a", "train/b", "test"}, "set/train instead"},
      {{"train2017/a", "train2017/b", "val2017/a"}, "set/train2017 instead"},
      {{"seg_train/seg_train/a", "seg_train/seg_train/b", "seg_test/seg_test/a"}, "set/seg_train/seg_train instead"},
      {{"train/a", "train/b"}, "set/train instead"},
      {{"archive/pets/train/a", "archive/pets/train/b", "archive/pets/valid/a"}, "set/archive/pets/train instead"},
      {{"train", "test"}, "set/train instead, once its photos are in a folder for each class"},
      {{"extra/a", "extra/b", "train/a", "train/b"}, "set/train instead, or if they are classes"},
      {{"learn/a", "learn/b", "test/a", "test/b"}, "set/learn instead"},
      {{"fold_1/a", "fold_1/b", "fold_2/a", "fold_2/b"}, "set/fold_1 instead"},
      {{"a/train", "a/test", "b/train", "b/test"}, R"(set/a holds "train" beside "test")"},
      {{"a", "b", "test/a", "test/b"}, "set/test has folders of the same classes"}};
  for (const auto& [folders, message] : cases) EXPECT_THAT(outcome(folders), HasSubstr(message));
}

TEST_F(Folders, PhotosBesideTheirMasksAreRefused) {
  for (const std::vector<std::string>& folders :
       std::vector<std::vector<std::string>>{{"images", "masks"},
                                             {"train_images", "train_masks"},
                                             {"JPEGImages", "SegmentationClass"},
                                             {"Images/a", "Ground Truth/a"},
                                             {"1/images", "1/masks", "2/images", "2/masks"}}) {
    EXPECT_THAT(outcome(folders), HasSubstr("look like photos and their labels")) << folders[0];
  }
}

TEST_F(Folders, ClassesMayHaveTheNamesOfOtherThings) {
  EXPECT_EQ(outcome({"bus", "train"}), "bus train");
  EXPECT_EQ(outcome({"bus", "train/diesel", "train/steam"}), "bus train");
  EXPECT_EQ(outcome({"exam", "test", "train"}), "exam test train");
  EXPECT_EQ(outcome({"test_tube/1", "train_station/1"}), "test_tube train_station");
  EXPECT_EQ(outcome({"mask", "no_mask"}), "mask no_mask");
  EXPECT_EQ(outcome({"1/1", "1/2", "2/1", "2/2"}), "1 2");
}

TEST_F(Folders, AClassInAFormatThatIsNotReadIsRefused) {
  write_photos(root / "a", 1);
  write_file(root / "a/000.dcm", "DICM");
  write_file(root / "notes/list.csv", "a");
  EXPECT_THAT(open_image_folder(roots, root)->info().warnings, ElementsAre(HasSubstr("notes has no readable images")));
  write_file(root / "b/series/000.DCM", "DICM");
  EXPECT_THAT(error_of([&] { open_image_folder(roots, root); }),
              HasSubstr("b has only images that cannot be read, such as 000.DCM"));
}

TEST_F(Folders, AFolderOpensOnlyItsOwnRegularFilesDirectly) {
  write_file(root / "a/plain", "abc");
  write_file(scratch.path / "outside/secret", "abc");
  fs::create_symlink(scratch.path / "outside/secret", root / "a/link");
  fs::create_directory_symlink(scratch.path / "outside", root / "away");
  ASSERT_EQ(::mkfifo((root / "a/fifo").c_str(), 0600), 0);
  const auto folder = roots.open_folder(root / "a");
  EXPECT_EQ(folder->open("plain").value_or(File()).read_all(), "abc");
  for (const char* name : {"link", "fifo", "absent", "..", "../away/secret"}) EXPECT_FALSE(folder->open(name)) << name;
  EXPECT_FALSE(roots.open_folder(root / "away")->open("secret"));
}

TEST_F(Folders, PhotosThatAreGoneKeepTheirPlaces) {
  for (const char* folder : {"a", "a/inner", "a b", "b"}) write_photos(root / folder, 2);
  const auto before = open_image_folder(roots, root);
  fs::remove_all(root / "a/inner");
  fs::remove(root / "a b/000.png");
  write_file(root / "b/001.png", "");
  const auto list = [&](const auto& take) {
    for (int64_t index = 0; index < before->info().samples; ++index) take(before->name(index));
  };
  const auto after = scan("image_folder", root, [&](ScanRequest& request) {
    request.classes = before->info().classes;
    request.has_checkpoint = true;
    request.for_each_earlier_name = list;
  });
  ASSERT_EQ(after->info().samples, 8);
  for (int64_t index = 0; index < 8; ++index) {
    EXPECT_EQ(after->name(index), before->name(index));
    EXPECT_EQ(after->class_of(index), before->class_of(index));
  }
  EXPECT_EQ(after->info().skipped.size(), 4);
}

}  // namespace
}  // namespace traind
