#include <fmt/format.h>

#include "engine/data/cells.h"
#include "engine/data/survey.h"
#include "tests/engine/data/fixture.h"

namespace traind {
namespace {

using namespace std::string_literals;

class Tables : public Data {
 protected:
  Tables() {
    for (const char* name : {"a", "b", "c"}) add_photo(fmt::format("photos/{}.png", name));
  }

  void add_photo(const std::string& name) const { write_file(root / name, png_file(4, 4, noise(48, hash_of(name)))); }

  std::shared_ptr<const Dataset> open(const std::string& text, const Adjust& adjust = {}) const {
    write_file(root / "t.csv", text);
    return scan("table", root / "t.csv", adjust);
  }

  // Each sample's stem and targets, or else the refusal.
  std::string read(const std::string& text, const Adjust& adjust = {}) const {
    try {
      return describe(*open(text, adjust));
    } catch (const Error& error) {
      return error.what();
    }
  }

  static std::string describe(const Dataset& set) {
    const DatasetInfo& info = set.info();
    std::vector<std::string> samples;
    for (int64_t index = 0; index < info.samples; ++index) {
      std::vector<float> row(info.outputs, -7);
      int32_t label = -1;
      const std::string& field = info.schema.fields.back().name;
      set.read_targets(index, field == fields::kLabel ? Sample().add(field, std::span(&label, 1))
                                                      : Sample().add(field, std::span(row)));
      samples.push_back(fmt::format("{}={}", fs::path(set.name(index)).stem().string(),
                                    label >= 0 ? info.classes[label] : fmt::to_string(fmt::join(row, "/"))));
    }
    return fmt::format("{} {}: {}", info.schema.fields.back().name, fmt::join(info.classes, "/"),
                       fmt::join(samples, " "));
  }

  static Adjust learning(std::string_view field, const std::vector<std::string>& columns = {}) {
    return [=](ScanRequest& request) {
      request.target = field;
      request.table.target_columns = columns;
    };
  }
};

std::string utf16(std::u16string_view text) { return {reinterpret_cast<const char*>(text.data()), 2 * text.size()}; }

TEST_F(Tables, AreReadAlikeHoweverTheyWereSaved) {
  for (const std::string& text : std::vector<std::string>{
           "image,pet\nphotos/a.png,cat\nphotos/b.png,dog\nphotos/c.png,cat\n",
           "image,pet\nphotos/c.png,cat\nphotos/b.png,dog\n./photos//a.png,cat",
           "\uFEFFimage;pet\r\nphotos\\a.png;cat\r\n;\r\nphotos\\b.png;dog\r\n\r\nphotos\\c.png;cat\r\n",
           "pet\timage\rcat\ta.png\rdog\tb.png\rcat\tc.png\r",
           "sep=|\r\nimage|pet\r\na|cat\r\nb|dog\r\nc|cat\r\n",
           "Our pets,,\n,,\nExported:,today,\n,Foto,Tier,\n,a,cat,\n,b,dog,\n,c,cat,\n,,,\n",
           ("\"image\" , \"pet\",notes\n \"a.png\" , cat\u00A0,\"two\nlines, \"\"quoted\"\"\"\n"
            "b.png,dog,5\" tall\nc.png,cat,\n"),
           ",id,image,pet,split\n0,7,a.png,cat,train\n1,8,b.png,dog,test\n2,9,c.png,cat,train\n",
           ",pet\na.png,cat\nb.png,dog\nc.png,cat\n",
           "image,pet\na.png,cat\nb.png,dog\nimage,pet\nc.png,cat\na,CAT \n",
           fmt::format("image,pet\n{0}/photos/a.png,cat\nphotos/../photos/b.png,dog\n{0}/photos/c,cat\n",
                       root.string()),
           utf16(u"\uFEFFimage\tpet\r\na.png\tcat\r\nb.png\tdog\r\nc.png\tcat\r\n"),
           "image,pet,notes\na.png,cat,caf\xe9\nb.png,dog,\nc.png,cat,\n",
       }) {
    EXPECT_EQ(read(text), "label cat/dog: a=cat b=dog c=cat") << text;
  }
}

TEST_F(Tables, RowsAndLettersMayStraddleBlocks) {
  std::u16string text = u"\uFEFFimage,pet\r\n";
  for (int row = 0; row < 20'000; ++row) text += row % 3 == 0 ? u"a,\U0001F408\r\n" : u"b,\"d\r\ng\"\r\n";
  EXPECT_EQ(read(utf16(text)), "label d\r\ng/\U0001F408: a=\U0001F408 b=d\r\ng");
  EXPECT_THAT(read(utf16(text + u"c,\r\n")), HasSubstr(R"(row 20002, column "pet": the cell is empty)"));
}

TEST_F(Tables, TheColumnsTellTheTargets) {
  EXPECT_EQ(read("image,x,y\na,TRUE,0\nb,false,1.0\nc,No,0\n"), "tags x/y: a=1/0 b=0/1 c=0/0");
  EXPECT_EQ(read("image,x,y\na,0.5,1e-1\nb,2,-3.25\n"), "values x/y: a=0.5/0.1 b=2/-3.25");
  EXPECT_EQ(read("image,ok\na,TRUE\nb,FALSE\n"), "label FALSE/TRUE: a=TRUE b=FALSE");
  EXPECT_EQ(read("image,patient_id,fold,age\na,1,0,30\nb,2,1,41\n", learning(fields::kValues)),
            "values age: a=30 b=41");
  EXPECT_EQ(read("image,n\na,10\nb,2.0\nc,-1\n", learning(fields::kLabel)), "label -1/2/10: a=10 b=2 c=-1");
  EXPECT_EQ(read("image,x,y\na,0,1\nb,1,0\n", learning(fields::kLabel)), "label x/y: a=y b=x");
  EXPECT_EQ(read("image,x\na,0\nb,1\n", learning(fields::kTags)), "tags x: a=0 b=1");
  EXPECT_EQ(read("image,x,y,z\na,1,2,u\nb,3,4,v\n", learning(fields::kValues, {"Y", "x"})), "values y/x: a=2/1 b=4/3");
  EXPECT_EQ(read("image,tags\na,sun; sea\nb,\nc,Sea;sea;\n", [](ScanRequest& own) { own.table.label_separator = ";"; }),
            "tags sea/sun: a=1/1 b=0/0 c=1/0");
  EXPECT_EQ(read("image,tag\na,x\nb,y\na.png,y\na,x\n", learning(fields::kTags)), "tags x/y: a=1/1 b=0/1");
}

TEST_F(Tables, ColumnsNeedNoNamingWhereOnlyOneReadingFits) {
  const std::string mixed = "image,pet,weight\na,cat,1.5\nb,dog,2\n";
  EXPECT_EQ(read(mixed, learning(fields::kValues)), "values weight: a=1.5 b=2");
  EXPECT_EQ(read(mixed, learning(fields::kLabel)), "label cat/dog: a=cat b=dog");
  EXPECT_THAT(read("image,x,y\na,3kg,1\nb,4kg,2\n", learning(fields::kValues)), HasSubstr("is no number"));
  EXPECT_EQ(read("Image,Id\na,w_1\nb,w_2\nc,w_1\n"), "label w_1/w_2: a=w_1 b=w_2 c=w_1");
  EXPECT_EQ(read("image,breed_id\na,7\nb,9\n", learning(fields::kLabel)), "label 7/9: a=7 b=9");
  EXPECT_EQ(read("image,blur,tissue_fold,cv_fold\na,0,1,0\nb,1,0,1\n"), "tags blur/tissue_fold: a=0/1 b=1/0");
  EXPECT_EQ(read("image,car\na,red van\nb,red bus\nc,old van\n"),
            "label old van/red bus/red van: a=red van b=red bus c=old van");
  EXPECT_THAT(open("image,pet,split\na,cat,train\nb,dog,test\n", learning("", {"pet"}))->info().warnings,
              ElementsAre(HasSubstr("does not decide the split")));
}

TEST_F(Tables, ListsOfTagsAreReadAsPeopleAndProgramsWriteThem) {
  const auto commas = [](ScanRequest& request) { request.table.label_separator = ", "; };
  for (const char* text : {"image;tags\na;sun,sea\nb;\nc;sea, \n", "image;tags\na;['sun', 'sea']\nb;[]\nc;['sea']\n",
                           "image;tags\na;[\"sun\",\"sea\"]\nb;()\nc;('sea',)\n"}) {
    EXPECT_EQ(read(text, commas), "tags sea/sun: a=1/1 b=0/0 c=1/0") << text;
  }
  EXPECT_EQ(read("image;tags\na;[3, 12]\nb;[3]\n", commas), "tags 3/12: a=1/1 b=1/0");
  EXPECT_EQ(read("image;tags\na;[old], x\nb;[old]\n", commas), "tags [old]/x: a=1/1 b=1/0");
}

TEST_F(Tables, SetsWhosePhotosAreNumberedAlikeKeepTheirOwn) {
  for (const std::string set : {"train", "val"}) {
    write_file(root / "set" / (set + ".csv"), "image,pet\n1.png,cat\n2.png,dog\n");
    for (const char* name : {"1.png", "2.png"}) add_photo(fmt::format("set/{}/images/{}", set, name));
  }
  const FoundData found = survey_data(roots, root / "set");
  ASSERT_EQ(found.sets.train, root / "set/train.csv");
  ASSERT_EQ(found.sets.validation, root / "set/val.csv");
  const auto validation = scan("table", found.sets.validation, [&](ScanRequest& request) {
    request.table = scan("table", found.sets.train)->info().table;
    request.root_belongs_to = found.sets.train;
  });
  EXPECT_EQ(validation->info().table.root, root / "set/val/images");

  for (const char* name : {"lab/batch1/1.png", "lab/batch2/2.png"}) add_photo(name);
  write_file(root / "lab/labels.csv", "image,pet\nbatch1/1.png,cat\nbatch2/2.png,dog\n");
  EXPECT_EQ(survey_data(roots, root / "lab").sets.train, root / "lab/labels.csv");
}

TEST_F(Tables, WhatCouldMeanTwoThingsIsRefusedWithTheKeyThatChooses) {
  for (const auto& [text, key] : std::vector<std::pair<std::string, std::string>>{
           {"image,n\na,1\nb,2\n", "set task"},
           {"image,n\na,1.0\nb,0.0\n", "set task"},
           {"image,m,n\na,1,5\nb,2,0\n", "set task"},
           {"image,pet,colour\na,cat,red\nb,dog,blue\n", "data.target_columns"},
           {"image,pet,age\na,cat,1.5\nb,dog,2\n", "data.target_columns"},
           {"image,score,age\na,0.5,3\nb,1.5,2\n", "data.target_columns"},
           {"image,width,height,score\na,4,4,0.5\nb,4,4,1.5\n", "data.target_columns"},
           {"image,id\na,7\nb,9\n", "data.target_columns"},
           {"image,tags\na,x;y\nb,x\nc,y\n", "data.label_separator"},
           {"image,pet\na,cat dog\nb,cat\nc,dog\n", "data.label_separator"},
           {"image,pet\na,cat/dog\nb,cat\nc,dog\n", "data.label_separator"},
           {"image,tags\na,haze road\nb,haze water\nc,road water\n", "data.label_separator"},
           {"image,tags\na,\"['x', 'y']\"\nb,['x']\nc,['y']\n", "data.label_separator"},
           {"image,labels\na,\"1,2\"\nb,3\nc,\"0,4\"\n", "data.label_separator"},
           {"image,target\na,16 0\nb,3\nc,7 1 2\n", "data.label_separator"},
           {"image,age_group,sex\na,young,f\nb,old,m\n", "data.target_columns"},
           {"image,patient_id\na,p1\nb,p2\n", "data.target_columns"},
           {"image,letter\na,q\nb,Q\n", "set task"},
           {"left,right,pet\na.png,b.png,cat\nb.png,c.png,dog\n", "data.image_column"},
       }) {
    EXPECT_THAT(read(text), HasSubstr(key)) << text;
  }
  EXPECT_EQ(read("image,letter\na,q\nb,Q\n", learning(fields::kLabel)), "label Q/q: a=q b=Q");
}

TEST_F(Tables, DecimalCommasAndThousandsAreReadRightOrRefused) {
  EXPECT_EQ(read("image;x\na;1,5\nb;1,250\n"), "values x: a=1.5 b=1.25");
  EXPECT_EQ(read("image,x\na,\"0,125\"\nb,2\n"), "values x: a=0.125 b=2");
  EXPECT_EQ(read("image;x\na;1.234,5\nb;2.000\nc;1\u202F000,5\n"), "values x: a=1234.5 b=2000 c=1000.5");
  EXPECT_EQ(read("image,x\na,\"1,234.5\"\nb,\"2,000\"\n"), "values x: a=1234.5 b=2000");
  EXPECT_EQ(read("image,x\na,1.234\nb,\u22122\n"), "values x: a=1.234 b=-2");
  for (const char* text : {"image,x\na,2\nb,\"1,234\"\n", "image;x\na;2\nb;1.234\n", "image;x\na;1,5\nb;1.234\n",
                           "image,x\na,0.5\nb,\"1,234\"\n", "image;x\na;0.5\nb;1,5\n", "image,x\na,2\nb,1,5\n",
                           "image,x,\na,2,\nb,1,5\n", "image,x,notes\na,2,\nb,1,5,\n"}) {
    EXPECT_THAT(read(text, learning(fields::kValues)), AllOf(HasSubstr("row 3"), HasSubstr("decimal"))) << text;
  }
  EXPECT_EQ(parse_number("10²"), std::nullopt);
  EXPECT_EQ(parse_number("1,23,456.5"), std::nullopt);
}

TEST_F(Tables, ABadCellIsRefusedWithItsRowAndColumn) {
  for (const char* cell : {"", "NaN", "inf", "n/a", "#DIV/0!", "approx. 3", "1e99", "3 kg"}) {
    for (const std::string_view field : {"", fields::kValues}) {
      EXPECT_THAT(read(fmt::format("Title\r\n\r\nimage,x\r\na,1.5\r\nb,{}\r\nc,2\r\n", cell), learning(field)),
                  HasSubstr(R"(t.csv: row 5, column "x")"))
          << cell;
    }
  }
  EXPECT_THAT(read("image,x\na,1\na,1\nb,2\nb,2\nc,tow\n", learning(fields::kLabel)),
              HasSubstr(R"(row 6, column "x")"));
  EXPECT_THAT(read("image,x,y\na,1,0\nb,0,x\nc,1,1\n"), HasSubstr(R"(row 3, column "y")"));
  EXPECT_THAT(read("image,pet\na,cat\nb,NaN\n"), HasSubstr(R"(row 3, column "pet")"));
  EXPECT_THAT(read("image,pet\n,cat\nb,dog\n"), HasSubstr(R"(row 2, column "image")"));
  EXPECT_THAT(read("image,pet\na,cat\nb,caf\xe9\n"), AllOf(HasSubstr("row 3"), HasSubstr("UTF-8")));
  EXPECT_THAT(read("image,pet\na,cat\nb,\"dog\nc,\"cat\"\n"), HasSubstr("row 3 has a quote"));
  EXPECT_THAT(read("image,pet\na,cat\nb,dog\na.png,dog\n"), HasSubstr(R"(rows 2 and 4 both name "a.png")"));
  EXPECT_THAT(read("a.png,cat\nb.png,dog\n"), HasSubstr("header"));
  EXPECT_THAT(read("image,pet\n"), HasSubstr("0 samples"));
  EXPECT_THAT(read(utf16(u"image,pet\na,cat\n")), HasSubstr("UTF-16"));
}

TEST_F(Tables, AMissingPhotoIsRefusedAndADamagedOneIsSkipped) {
  EXPECT_THAT(read("foto,pet\nz,cat\na,cat\nb,dog\nd,dog\nc,dog\n"),
              AllOf(HasSubstr(R"(row 2, column "foto")"), HasSubstr("photos/z")));
  EXPECT_THAT(read("image,pet\na.png,cat\nb.png,dog\nC.PNG,dog\n"), HasSubstr(R"("c.png", which differs in case)"));
  EXPECT_THAT(read("image,pet\nC:\\photos\\a.png,cat\nC:\\photos\\b.png,dog\n"), HasSubstr("another computer"));
  write_file(scratch.path / "outside.png", png_file(4, 4, noise(48, 0)));
  fs::create_symlink(scratch.path / "outside.png", root / "link.png");
  for (const std::string& path : {"../outside.png"s, "link.png"s, (scratch.path / "outside.png").string()}) {
    EXPECT_THAT(read(fmt::format("image,pet\nphotos/a.png,cat\nphotos/b.png,dog\n{},dog\n", path)),
                AllOf(HasSubstr("row 4"), HasSubstr("outside the data roots")));
  }
  fs::remove(root / "link.png");
  write_file(root / "photos/b.png", "");
  EXPECT_EQ(read("image,x\na,0.5\nb,1\nc,2\n"), "values x: a=0.5 c=2");
  add_photo("photos/c.jpg");
  EXPECT_THAT(read("image,x\na,0.5\nc,2\n"), AllOf(HasSubstr("row 3"), HasSubstr("c.jpg or c.png")));
}

TEST_F(Tables, AnotherSetIsMatchedByNameAndHasItsOwnPhotos) {
  const auto like = [&](std::string_view field, const std::vector<std::string>& classes) {
    return [=, this](ScanRequest& request) {
      request.target = field;
      request.classes = classes;
      request.table.root = root / "photos";
      request.root_belongs_to = root / "train.csv";
    };
  };
  EXPECT_EQ(read("image,pet\na,Dog\nb,eel\n", like(fields::kLabel, {"cat", "dog", "eel"})),
            "label cat/dog/eel: a=dog b=eel");
  EXPECT_EQ(read("Y,image,X\n1,a,2\n", like(fields::kValues, {"x", "y"})), "values x/y: a=2/1");
  EXPECT_THAT(read("image,pet\na,dog\nb,cot\n", like(fields::kLabel, {"cat", "dog"})),
              HasSubstr(R"(row 3 has the label "cot")"));
  EXPECT_THAT(read("image,x\na,1\n", like(fields::kValues, {"x", "y"})), HasSubstr(R"(no column "y")"));

  for (const char* table : {"val.csv", "new/labels.csv"}) write_file(root / table, "image,pet\na,cat\nb,cat\n");
  for (const char* name : {"valid/a.png", "valid/b.png", "new/a.png", "new/b.png"}) add_photo(name);
  EXPECT_EQ(scan("table", root / "val.csv", like(fields::kLabel, {"cat"}))->info().table.root, root / "valid");
  EXPECT_EQ(scan("table", root / "new/labels.csv", like(fields::kLabel, {"cat"}))->info().table.root, root / "new");
  fs::remove_all(root / "photos");
  EXPECT_THAT(read("image,pet\na,cat\nb,dog\n"), HasSubstr("set data.root"));
}

TEST_F(Tables, APhotoThatACheckpointListsStaysWhenItIsGone) {
  fs::remove(root / "photos/b.png");
  const auto set = open("image,pet\na,cat\nb,dog\nc,cat\n", [](ScanRequest& request) {
    request.for_each_earlier_name = [](const auto& take) {
      std::ranges::for_each(std::array{"a.png", "b.png", "c.png"}, take);
    };
  });
  EXPECT_EQ(set->name(1), "b.png");
  EXPECT_EQ(set->info().skipped.size(), 1);
  EXPECT_EQ(set->resolve_name("c"), "c.png");
}

TEST_F(Tables, ASurveyFindsThemUnlessTheFoldersAreClasses) {
  for (const char* name : {"train.csv", "val.csv", "test.csv"}) write_file(root / name, "image,pet\na,cat\nb,dog\n");
  write_file(root / "classes.csv", "number,name\n0,cat\n1,dog\n");
  for (const fs::path& path : {root, root / "train.csv"}) {
    const FoundData found = survey_data(roots, path);
    EXPECT_EQ(found.sets.train, root / "train.csv");
    EXPECT_EQ(found.sets.validation, root / "val.csv");
  }
  for (const char* name : {"pets/cat/1.png", "pets/dog/2.png"}) add_photo(name);
  write_file(root / "pets/index.csv", "path,blur\ncat/1.png,0.5\ndog/2.png,0.1\n");
  const FoundData found = survey_data(roots, root / "pets");
  EXPECT_EQ(found.format->name, "image_folder");
  EXPECT_THAT(found.warnings, ElementsAre(HasSubstr("index.csv")));
}

}  // namespace
}  // namespace traind
