#pragma once

// From the files of a prediction to the samples of a graph that is fed by name.

#include <functional>
#include <map>

#include "traind/internal/worker.pb.h"
#include "worker/config/feeds.h"

namespace traind {

// They may lack some of the graph's inputs.
struct NamedSamples {
  Schema schema;
  int64_t count = 0;
  // Fills the schema's fields. Refuses a sample that cannot be read.
  std::function<void(int64_t index, const Sample& sample)> read;
};

class NamedFiles {
 public:
  // The files that hold some samples together: a folder's arrays, a table without photos, or one photo.
  struct Group {
    std::string path;
    std::vector<const internal::Input*> files;
    // Among all the photos.
    int64_t photo = 0;
  };

  // Both arguments must outlive this. Refuses a table that is for the photos' further inputs and cannot be read.
  NamedFiles(const PhaseSettings& phase, const google::protobuf::RepeatedPtrField<internal::Input>& files);

  // In the order of their first files.
  const std::vector<Group>& groups() const { return groups_; }
  // Refuses files that do not fit the graph's inputs. The result must not outlive this.
  NamedSamples open(const Group& group);
  // The most that this and the samples of one group have held, or will hold for photos.
  int64_t bytes() const;

 private:
  // The inputs that a table has columns for.
  struct Table {
    std::vector<Field> fields;
    int64_t rows = 0;
    std::vector<uint32_t> words;
    // By the name of a row's photo without its folder and extension: that photo's path, and the row.
    std::multimap<std::string, std::pair<std::string, int64_t>> photos;

    void store(int64_t row, const Sample& sample) const;
    int64_t row_of(const std::string& photo) const;
  };

  const Field* input_in(const internal::Input& file) const;
  void add_array(const internal::Input& file, std::map<std::string, size_t>& by_folder);
  Table read_table(const internal::Input& file);
  NamedSamples open_arrays(const Group& group) const;
  NamedSamples open_photo(const Group& group);

  const PhaseSettings& phase_;
  const std::vector<Field> inputs_;
  const Transform transform_;
  std::vector<Group> groups_;
  std::optional<Table> table_of_photos_;
  int64_t table_bytes_ = 0;
  // Null if there are no photos. The reader is made for the first that is read.
  std::shared_ptr<const Dataset> photos_;
  std::unique_ptr<SampleReader> reader_;
};

}  // namespace traind
