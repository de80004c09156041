#include "worker/artifacts/hub.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/environment.h"
#include "base/error.h"
#include "base/text.h"
#include "engine/checkpoint/safetensors.h"
#include "worker/artifacts/download.h"
#include "worker/artifacts/transformers.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultPatienceSeconds = 30;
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

// A file on its way into the cache. What a killed worker leaves of one, the next download overwrites.
struct Partial {
  ~Partial() { ::unlink(path.c_str()); }

  fs::path path;
};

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
  }

  fs::path path_of(const HubFile& file) const { return folder_ / "snapshots" / snapshot() / file.name; }
  bool has(const HubFile& file) const { return fs::exists(path_of(file)); }

  bool is_known_to_lack(const HubFile& file) const { return fs::exists(absence_marker(file)); }
  void note_lack(const HubFile& file) const {
    fs::create_directories(absence_marker(file).parent_path());
    File::open(absence_marker(file), O_WRONLY | O_CREAT);
  }

  // False if the hub does not have the file.
  bool fetch(const HubFile& file) const {
    if (has(file)) return true;
    if (is_offline()) {
      fail(ErrorCode::kFailedPrecondition, "its {} is not in the cache, {}, and HF_HUB_OFFLINE is set", file.name,
           folder_.parent_path().string());
    }
    fs::create_directories(work_folder_);
    const File turn = File::open(work_folder_ / "traind.lock", O_RDWR | O_CREAT);
    ::flock(turn.descriptor(), LOCK_EX);
    if (has(file)) return true;
    const Partial partial{work_folder_ / "traind.incomplete"};
    return download_through(partial.path, file);
  }

 private:
  fs::path reference() const { return folder_ / "refs" / fmt::to_string(fmt::join(revision_, "/")); }
  fs::path absence_marker(const HubFile& file) const { return folder_ / ".no_exist" / snapshot() / file.name; }

  // The revision's commit. Mirrors do not all tell it, and then the revision's own name serves.
  std::string snapshot() const {
    const std::string commit = read_line(reference());
    return is_plain_name(commit) ? commit : fmt::to_string(fmt::join(revision_, "--"));
  }

  bool download_through(const fs::path& partial, const HubFile& file) const {
    std::string endpoint = variable_or("HF_ENDPOINT", "https://huggingface.co");
    while (endpoint.ends_with('/')) endpoint.pop_back();
    const DownloadRequest request{
        .url =
            fmt::format("{}/{}/resolve/{}/{}", endpoint, fmt::join(name_, "/"), fmt::join(revision_, "%2F"), file.name),
        .token = hub_token(),
        .most_bytes = file.most_bytes,
        .patience_seconds =
            parse_count(environment_variable("HF_HUB_DOWNLOAD_TIMEOUT")).value_or(kDefaultPatienceSeconds)};
    File body = File::open(partial, O_RDWR | O_CREAT | O_TRUNC);
    DownloadResponse response =
        about(fmt::format("cannot download {}", file.name), [&] { return download(request, body); });
    if (response.status != 200) {
      explain_refusal(response, !request.token.empty());
      return false;
    }
    body.sync();
    if (!file.is_sound(std::move(body))) {
      fail(ErrorCode::kFailedPrecondition,
           "what the hub sent as {} is damaged, or is something else; check HF_ENDPOINT", file.name);
    }
    const std::string& told = response.headers["x-repo-commit"];
    const std::string commit = is_plain_name(told) ? told : snapshot();
    publish(partial, folder_ / "snapshots" / commit / file.name);

    File pointer = File::open(partial, O_WRONLY | O_CREAT | O_TRUNC);
    pointer.write(std::as_bytes(std::span(commit)));
    pointer.sync();
    publish(partial, reference());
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
};

// Transformers caches a model without it, unless its image processor is used too.
void fetch_preprocessor(const Repository& repository) {
  if (!repository.has(kConfig) || repository.is_known_to_lack(kPreprocessor) || is_offline()) return;
  const ConfigFile config(kConfigFile, File::open(repository.path_of(kConfig), O_RDONLY));
  if (!is_built_in_type(transformers_type(config))) return;
  if (!repository.fetch(kPreprocessor)) return repository.note_lack(kPreprocessor);
  repository.fetch(kConfig);  // The revision may have moved on since that was cached.
}

HubModel fetch_model(const Repository& repository) {
  HubModel model{.why_no_config = "it has no config.json"};
  bool lacks_config = false;
  try {
    lacks_config = !repository.is_known_to_lack(kConfig) && !repository.fetch(kConfig);
  } catch (const Error& error) {
    if (!repository.has(kWeights)) throw;  // timm caches the weights alone.
    model.why_no_config = error.what();
  }
  fetch_preprocessor(repository);
  if (!repository.fetch(kWeights)) {
    refuse("the hub answered 404: {}", lacks_config
                                           ? "there is no such model, or it has no model.safetensors; check its name"
                                           : "the model has no model.safetensors, and no other format is read");
  }
  if (lacks_config) repository.note_lack(kConfig);
  model.weights = repository.path_of(kWeights);
  if (repository.has(kConfig)) model.config = repository.path_of(kConfig);
  if (repository.has(kPreprocessor)) model.preprocessor = repository.path_of(kPreprocessor);
  return model;
}

}  // namespace

HubModel fetch_from_hub(std::string_view address) {
  return about(address, [&] {
    try {
      return fetch_model(Repository(address));
    } catch (const fs::filesystem_error& error) {
      fail(ErrorCode::kFailedPrecondition,
           "cannot cache it in {}: {}; set HF_HOME to a folder that the daemon can write", error.path1().string(),
           error.code().message());
    }
  });
}

}  // namespace traind
