#include "client/trainctl/job_uploads.h"

#include <algorithm>

#include "base/path_pattern.h"
#include "client/trainctl/terminal.h"
#include "client/trainctl/upload/names.h"
#include "client/trainctl/upload/references.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

bool has_list_file(const v1::DataSpec& data) {
  return data.validation_list_size() == 1 && data.validation_list(0).ends_with(".txt");
}

// The job's own, and then each phase's.
std::vector<v1::DataSpec*> data_of(v1::JobSpec& spec) {
  std::vector<v1::DataSpec*> all;
  if (spec.has_data()) all.push_back(spec.mutable_data());
  for (v1::PhaseSpec& phase : *spec.mutable_phases()) {
    if (phase.has_data()) all.push_back(phase.mutable_data());
  }
  return all;
}

// Null where a field is not set.
std::vector<std::string*> path_fields(v1::JobSpec& spec) {
  std::vector<std::string*> fields{spec.model().has_weights() ? spec.mutable_model()->mutable_weights() : nullptr,
                                   spec.model().has_onnx() ? spec.mutable_model()->mutable_onnx() : nullptr};
  for (v1::DataSpec* data : data_of(spec)) {
    fields.insert(fields.end(), {data->has_train() ? data->mutable_train() : nullptr,
                                 data->has_validation() ? data->mutable_validation() : nullptr,
                                 data->has_root() ? data->mutable_root() : nullptr,
                                 has_list_file(*data) ? data->mutable_validation_list(0) : nullptr});
  }
  return fields;
}

// The uploads of one spec. A folder that needs nothing outside it is an upload of its own, and so has the name that
// `trainctl upload` gives it. All other data shares one, in which the daemon finds each file's neighbours where it
// would on this machine.
class SpecUploads {
 public:
  SpecUploads(const Sender& sender, fs::path base, std::string format)
      : sender_(sender), base_(std::move(base)), format_(std::move(format)), shared_(sender.new_selection()) {}

  void add_whole(const std::string& written) {
    if (const std::optional<fs::path> path = local(written)) add_alone(written, *path);
  }

  void add_onnx(const std::string& written) {
    const std::optional<fs::path> path = local(written);
    if (!path) return;
    Selection selection = sender_.new_selection();
    selection.add_named(*path);
    if (is_file(*path)) select_external_data(*path, selection);
    add_alone(written, *path, std::move(selection));
  }

  // A phase's fields have been filled in from the job's.
  void add_data(const v1::DataSpec& data) {
    const std::optional<fs::path> root = local(data.root());
    if (root && !is_folder(*root)) refuse("data.root: {} is not a folder", root->string());
    const std::optional<fs::path> train = local(data.train());
    const bool has_photos_elsewhere = !data.root().empty() && !(root && train);
    PhotoRoots roots{.are_certain = !data.root().empty()};
    if (root && train) {
      roots.folders = {*root};
      shared_.keep_folder(*root);
      in_shared_[data.root()] = *root;
    } else if (root) {
      add_alone(data.root(), *root);
    }
    if (train) {
      const Folders found = add_set(data.train(), *train, roots);
      if (data.root().empty()) roots.folders = found;
    }
    roots.are_certain = has_photos_elsewhere;
    if (const std::optional<fs::path> path = local(data.validation())) add_set(data.validation(), *path, roots);
    if (has_list_file(data)) add_whole(data.validation_list(0));
  }

  // Sends it all. Returns the URI for each path, as it was written.
  std::map<std::string, std::string> send() {
    std::map<std::string, std::string> uris;
    std::map<fs::path, Sender::Unpacked> archives;
    for (const auto& [written, place] : in_archives_) {
      auto [archive, inside] = place;
      if (!archives.contains(archive)) archives[archive] = sender_.send_archive(archive);
      const auto& [upload, top] = archives[archive];
      if (*inside.begin() == top) inside = inside.lexically_relative(top);
      uris[written] = uri_inside(upload, inside == "." ? "" : "/" + inside.string());
    }
    for (const auto& [written, place] : alone_) {
      const auto& [path, selection] = place;
      uris[written] = uri_inside(sender_.send(selection, path.filename()), selection.suffix_of(path));
    }
    if (in_shared_.empty()) return uris;
    const v1::Upload upload = sender_.send(shared_, first_shared_.filename());
    for (const auto& [written, path] : in_shared_) uris[written] = uri_inside(upload, shared_.suffix_of(path));
    return uris;
  }

 private:
  // Nothing for a URI, for a path of the daemon's, and for an archive or a path inside one, which this takes care of.
  std::optional<fs::path> local(const std::string& written) {
    if (written.empty() || written.find("://") != std::string::npos) return std::nullopt;
    fs::path path = local_path(base_, written);
    fs::path existing = path;
    for (std::error_code absent; !fs::exists(existing, absent) && existing.has_relative_path();) {
      existing = existing.parent_path();
    }
    const bool is_named_shard = existing == path && format_ == "shards" && has_ending(path.native(), ".tar");
    if (!is_named_shard && sender_.unpacks(existing)) {
      in_archives_[written] = {existing, path.lexically_relative(existing)};
      return std::nullopt;
    }
    const auto is_there = [](const std::string& part) { return is_folder(part); };
    if (existing == path) return path;
    if (const fs::path top = literal_part(path, is_there); top != path && is_folder(top)) return path;
    if (!written.starts_with('/')) refuse("--upload: there is no {}", path.string());
    if (left_.insert(written).second)
      print_note("{} is not here, and is left for the daemon to find", printable(written));
    return std::nullopt;
  }

  void add_alone(const std::string& written, const fs::path& path, std::optional<Selection> selection = {}) {
    if (!selection) selection.emplace(sender_.new_selection()).add_named(path);
    alone_.try_emplace(written, path, std::move(*selection));
  }

  // Returns where its photos were found.
  Folders add_set(const std::string& written, const fs::path& path, const PhotoRoots& roots) {
    Selection selection = sender_.new_selection();
    Folders found;
    if (is_folder(path)) {
      selection.add_named(path);
      add_references_of_folder(path, roots, selection);
    } else if (std::error_code absent; fs::exists(path, absent)) {
      selection.add_named(path);
      found = add_references_of_file(path, roots, selection);
    } else if (select_shards(path, selection) == 0) {
      refuse("--upload: no file matches {}", path.string());
    }
    if (selection.suffix_of(path).empty() && roots.folders.empty()) {
      add_alone(written, path, std::move(selection));
    } else {
      if (first_shared_.empty()) first_shared_ = path;
      shared_.merge(std::move(selection));
      in_shared_[written] = path;
    }
    return found;
  }

  static Folders add_references_of_file(const fs::path& file, const PhotoRoots& roots, Selection& selection) {
    std::string name = file.filename();
    if (has_ending(name, ".csv .tsv .tab")) return select_photos_of_table(file, roots, selection);
    if (has_ending(name, ".json")) return select_photos_of_coco(file, roots, selection);
    if (has_ending(name, ".yaml .yml")) {
      select_parts_of_yolo(file, selection);
      return {};
    }
    if (const size_t word = name.rfind("images"); word != std::string::npos) {
      // As train-labels-idx1-ubyte is for train-images-idx3-ubyte.
      name.replace(word, std::string_view("images").size(), "labels");
      if (const size_t rank = name.rfind("idx3"); rank != std::string::npos) name[rank + 3] = '1';
      selection.add_file(file.parent_path() / name);
    }
    select_classes_of_shards(file.parent_path(), selection);
    return {};
  }

  static void add_references_of_folder(const fs::path& folder, const PhotoRoots& roots, Selection& selection) {
    const std::vector<std::string> files = selection.paths();
    const bool lacks_photos = !roots.folders.empty() || std::ranges::none_of(files, is_photo);
    for (const fs::path file : files) {
      const fs::path parent = file.parent_path();
      if (parent == folder && has_ending(file.native(), ".yaml .yml")) select_parts_of_yolo(file, selection);
      const bool is_near_top = parent == folder || parent.parent_path() == folder;
      if (lacks_photos && is_near_top && has_ending(file.native(), ".json"))
        select_photos_of_coco(file, roots, selection);
    }
    select_labels_of_folder(folder, selection);
    select_classes_above_shards(folder, selection);
  }

  const Sender& sender_;
  fs::path base_;
  std::string format_;
  // Each by the path as it was written.
  std::map<std::string, std::pair<fs::path, Selection>> alone_;
  std::map<std::string, std::pair<fs::path, fs::path>> in_archives_;
  std::map<std::string, fs::path> in_shared_;
  std::set<std::string> left_;
  Selection shared_;
  fs::path first_shared_;
};

std::map<std::string, std::string> upload_paths(const Sender& sender, const fs::path& base, const v1::JobSpec& spec) {
  SpecUploads uploads(sender, base, spec.data().format());
  uploads.add_whole(spec.model().weights());
  uploads.add_onnx(spec.model().onnx());
  uploads.add_data(spec.data());
  for (const v1::PhaseSpec& phase : spec.phases()) {
    const v1::DataSpec& own = phase.data();
    if (has_list_file(own)) uploads.add_whole(own.validation_list(0));
    if (!own.has_train() && !own.has_validation() && !own.has_root()) continue;
    v1::DataSpec merged = spec.data();
    merged.MergeFrom(own);
    merged.clear_validation_list();
    uploads.add_data(merged);
  }
  return uploads.send();
}

}  // namespace

JobUploader::JobUploader(Connection& connection, const Arguments& arguments, const fs::path& job_file)
    : sender_(connection, arguments), base_(job_file.empty() ? fs::current_path() : job_file.parent_path()) {}

void JobUploader::rewrite(v1::JobSpec& spec) {
  const std::vector<std::string*> fields = path_fields(spec);
  std::vector<std::string> given{spec.data().format()};
  for (const std::string* field : fields) given.push_back(field != nullptr ? *field : "");
  if (!rewritten_.contains(given)) rewritten_[given] = upload_paths(sender_, base_, spec);
  const std::map<std::string, std::string>& uris = rewritten_.at(given);
  for (std::string* field : fields) {
    if (field != nullptr && uris.contains(*field)) *field = uris.at(*field);
  }
}

bool is_path_field(std::string_view key) {
  return has_ending(key, "model.weights model.onnx data.train data.validation data.root data.validation_list");
}

}  // namespace traind::trainctl
