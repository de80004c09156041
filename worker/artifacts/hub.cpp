#include "worker/artifacts/hub.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "engine/checkpoint/safetensors.h"
#include "worker/artifacts/download.h"
#include "worker/artifacts/transformers.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultPatienceSeconds = 30;
constexpr int kRetries = 4;
constexpr size_t kMaxNameBytes = 96;

struct HubFile {
  const char* name;
  int64_t most_bytes;
  // A proxy's login page has the status 200 too.
  bool (*is_sound)(File file);
};

bool is_json(File file) { return nlohmann::json::accept(file.read_all()); }

constexpr HubFile kConfig{kConfigFile, kMostConfigBytes, is_json};
constexpr HubFile kPreprocessor{kPreprocessorFile, kMostConfigBytes, is_json};
constexpr HubFile kWeights{"model.safetensors", int64_t{32} << 30, [](File file) {
                             try {
                               return !SafetensorsReader(std::move(file)).tensors().empty();
                             } catch (const Error&) {
                               return false;
                             }
                           }};

std::string variable_or(const char* name, const std::string& otherwise) {
  const std::string value = environment_variable(name);
  return value.empty() ? otherwise : value;
}

fs::path hub_home() {
  const fs::path caches = variable_or("XDG_CACHE_HOME", environment_variable("HOME") + "/.cache");
  return variable_or("HF_HOME", caches / "huggingface");
}

bool is_offline() {
  std::string value = environment_variable("HF_HUB_OFFLINE");
  std::ranges::transform(value, value.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

std::string read_line(const fs::path& path) {
  return fs::is_regular_file(path) ? trimmed(File::open(path, O_RDONLY).read_all()) : "";
}

std::string hub_token() {
  std::string token = trimmed(environment_variable("HF_TOKEN"));
  if (token.empty()) token = read_line(hub_home() / "token");
  if (!std::ranges::all_of(token, [](unsigned char letter) { return std::isgraph(letter); })) {
    refuse("HF_TOKEN has a space or a control character in it");
  }
  return token;
}

// Whether it is safe as one step of a path or a URL.
bool is_plain_name(std::string_view name) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) || letter == '-' || letter == '_' || letter == '.';
  };
  return !name.empty() && name.size() <= kMaxNameBytes && name[0] != '.' && std::ranges::all_of(name, is_plain);
}

std::vector<std::string> steps_of(std::string_view path) {
  std::vector<std::string> steps;
  for (const auto step : std::views::split(path, '/')) steps.emplace_back(step.begin(), step.end());
  return steps;
}

// One revision of a model. The revision's reference in the cache moves only in move_reference().
class Repository {
 public:
  explicit Repository(std::string_view address) {
    address.remove_prefix(kHubScheme.size());
    const size_t at = address.find('@');
    name_ = steps_of(address.substr(0, at));
    revision_ = steps_of(at == std::string_view::npos ? "main" : address.substr(at + 1));
    if (name_.size() != 2 || revision_.empty() || !std::ranges::all_of(name_, is_plain_name) ||
        !std::ranges::all_of(revision_, is_plain_name)) {
      refuse("it must be hf://owner/name or hf://owner/name@revision, such as hf://timm/resnet18.a1_in1k");
    }
    const fs::path cache = variable_or("HF_HUB_CACHE", hub_home() / "hub");
    folder_ = cache / fmt::format("models--{}--{}", name_[0], name_[1]);
    work_folder_ = cache / ".locks" / folder_.filename();
    snapshot_ = referenced_snapshot();
  }

  // The commit of the file that came last, or else the one that the cache refers to.
  const std::string& snapshot() const { return snapshot_; }

  fs::path path_of(const HubFile& file) const { return folder_ / "snapshots" / snapshot() / file.name; }
  bool has(const HubFile& file) const { return fs::exists(path_of(file)); }

  bool is_known_to_lack(const HubFile& file) const { return fs::exists(absence_marker(file)); }
  void note_lack(const HubFile& file) const {
    fs::create_directories(absence_marker(file).parent_path());
    File::open(absence_marker(file), O_WRONLY | O_CREAT);
  }

  // False if the hub does not have the file.
  bool fetch(const HubFile& file, int retries = kRetries) {
    if (has(file)) return true;
    if (is_offline()) {
      fail(ErrorCode::kFailedPrecondition, "its {} is not in the cache, {}, and HF_HUB_OFFLINE is set", file.name,
           folder_.parent_path().string());
    }
    take_turn();
    return has(file) || download_into_cache(file, retries);
  }

  void move_reference() const {
    if (turn_.descriptor() < 0 || snapshot_ == read_line(reference())) return;
    File pointer = File::open(work_folder_ / "traind.reference", O_WRONLY | O_CREAT | O_TRUNC);
    pointer.write(std::as_bytes(std::span(snapshot_)));
    pointer.sync();
    publish(pointer.path(), reference());
  }

 private:
  fs::path reference() const { return folder_ / "refs" / fmt::to_string(fmt::join(revision_, "/")); }
  fs::path absence_marker(const HubFile& file) const { return folder_ / ".no_exist" / snapshot() / file.name; }

  // The revision's commit. Mirrors do not all tell it, and then the revision's own name serves.
  std::string referenced_snapshot() const {
    const std::string commit = read_line(reference());
    return is_plain_name(commit) ? commit : fmt::to_string(fmt::join(revision_, "--"));
  }

  void take_turn() {
    if (turn_.descriptor() >= 0) return;
    fs::create_directories(work_folder_);
    turn_ = File::open(work_folder_ / "traind.lock", O_RDWR | O_CREAT);
    ::flock(turn_.descriptor(), LOCK_EX);
    snapshot_ = referenced_snapshot();  // Another process may have fetched the model meanwhile.
  }

  bool download_into_cache(const HubFile& file, int retries) {
    std::string endpoint = variable_or("HF_ENDPOINT", "https://huggingface.co");
    while (endpoint.ends_with('/')) endpoint.pop_back();
    const DownloadRequest request{
        .url =
            fmt::format("{}/{}/resolve/{}/{}", endpoint, fmt::join(name_, "/"), fmt::join(revision_, "%2F"), file.name),
        .token = hub_token(),
        .most_bytes = file.most_bytes,
        .patience_seconds =
            parse_count(environment_variable("HF_HUB_DOWNLOAD_TIMEOUT")).value_or(kDefaultPatienceSeconds),
        .retries = retries};
    const fs::path partial = work_folder_ / fmt::format("traind.{}.incomplete", file.name);
    DownloadResponse response =
        about(fmt::format("cannot download {}", file.name), [&] { return download(request, partial); });
    if (response.status != 200) {
      explain_refusal(response, !request.token.empty());
      return false;
    }
    if (!file.is_sound(File::open(partial, O_RDONLY))) {
      fs::remove(partial);
      fail(ErrorCode::kFailedPrecondition,
           "what the hub sent as {} is damaged, or is something else; check HF_ENDPOINT", file.name);
    }
    if (const std::string& told = response.headers["x-repo-commit"]; is_plain_name(told)) snapshot_ = told;
    publish(partial, path_of(file));
    return true;
  }

  static void publish(const fs::path& from, const fs::path& to) {
    fs::create_directories(to.parent_path());
    fs::rename(from, to);
  }

  // Returns if all that the response says is that a file is not there.
  void explain_refusal(DownloadResponse& response, bool has_token) const {
    const std::string& cause = response.headers["x-error-code"];
    if (response.status == 401 || response.status == 403) {
      refuse("the hub answered {}: there is no such model, or it is private or gated; check its name, {}",
             response.status,
             has_token ? "and that HF_TOKEN may read it" : "or set HF_TOKEN in the daemon's environment");
    }
    if (response.status != 404) {
      fail(ErrorCode::kFailedPrecondition, "the hub answered {}; try again later", response.status);
    }
    if (cause == "RepoNotFound") refuse("the hub answered 404: there is no such model; check its name");
    if (cause == "RevisionNotFound") refuse("the hub answered 404: it has no revision {}", fmt::join(revision_, "/"));
  }

  std::vector<std::string> name_;
  std::vector<std::string> revision_;
  fs::path folder_;
  fs::path work_folder_;
  std::string snapshot_;
  File turn_;  // Locked from the first download on.
};

// Transformers caches a model without it, unless its image processor is used too.
void fetch_preprocessor(Repository& repository) {
  if (!repository.has(kConfig) || repository.is_known_to_lack(kPreprocessor) || is_offline()) return;
  const ConfigFile config(kConfigFile, File::open(repository.path_of(kConfig), O_RDONLY));
  if (!is_built_in_type(transformers_type(config))) return;
  if (!repository.fetch(kPreprocessor)) repository.note_lack(kPreprocessor);
}

HubModel files_of(const Repository& repository, std::string why_no_config) {
  HubModel model{.weights = repository.path_of(kWeights), .why_no_config = std::move(why_no_config)};
  if (repository.has(kConfig)) model.config = repository.path_of(kConfig);
  if (repository.has(kPreprocessor)) model.preprocessor = repository.path_of(kPreprocessor);
  return model;
}

// All files are of one commit, though the revision may move on between any two.
void fetch_snapshot(Repository& repository) {
  constexpr int kMostCommits = 4;
  bool lacks_config = false;
  for (int round = 0; round < kMostCommits; ++round) {
    const std::string snapshot = repository.snapshot();
    // With the weights at hand, every worker of a machine without a network would wait through the retries.
    const int retries = repository.has(kWeights) ? 0 : kRetries;
    lacks_config = lacks_config || (!repository.is_known_to_lack(kConfig) && !repository.fetch(kConfig, retries));
    fetch_preprocessor(repository);
    if (!repository.fetch(kWeights)) {
      refuse("the hub answered 404: {}", lacks_config
                                             ? "there is no such model, or it has no model.safetensors; check its name"
                                             : "the model has no model.safetensors, and no other format is read");
    }
    if (repository.snapshot() != snapshot) continue;
    if (lacks_config) repository.note_lack(kConfig);
    return repository.move_reference();
  }
  fail(ErrorCode::kFailedPrecondition, "its revision keeps moving; name a commit, as in hf://owner/name@COMMIT");
}

HubModel fetch_model(std::string_view address) {
  try {
    Repository repository(address);
    fetch_snapshot(repository);
    return files_of(repository, "it has no config.json");
  } catch (const Error& error) {
    const Repository cached(address);
    if (!cached.has(kWeights) || cached.has(kConfig)) throw;
    return files_of(cached, error.what());  // timm caches the weights alone.
  }
}

}  // namespace

HubModel fetch_from_hub(std::string_view address) {
  return about(address, [&] {
    try {
      return fetch_model(address);
    } catch (const fs::filesystem_error& error) {
      fail(ErrorCode::kFailedPrecondition,
           "cannot cache it in {}: {}; set HF_HOME to a folder that the daemon can write", error.path1().string(),
           error.code().message());
    }
  });
}

}  // namespace traind
