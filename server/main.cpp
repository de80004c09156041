#include <malloc.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <array>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <limits>

#include "base/bucket_uri.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/gpu_features.h"
#include "base/text.h"
#include "base/wide_folders.h"
#include "server/daemon.h"
#include "server/log.h"
#include "server/scheduler/devices.h"
#include "server/store/recovery.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int kBadUsage = 2;
constexpr int kJobsPerGpu = 4;
// Several GPUs that no program keeps awake take tens of seconds to answer, and each model is then measured.
constexpr std::chrono::seconds kProbeTimeout{120};

constexpr const char* kExamples = R"(Examples:
  traind                                       serve the working directory's data on this machine
  traind --data-root /data --data-root /models let jobs read these two folders
  traind --devices cuda:0,cuda:1               use these two GPUs, and no others
  traind --devices cpu:0,cpu:1                 split the cores, for two jobs at a time or one with "devices": 2
  traind --launcher slurm --slurm-listen head:0   train on a cluster that shares this machine's files
  traind --device-memory 8GiB --jobs-per-device 2

Calls need the token in $TRAIND_TOKEN or, if that is not set, in the file `token` in the state directory.
That is the admin's; `trainctl token create` makes others.
SIGTERM or Ctrl-C makes running jobs checkpoint; the next daemon goes on with them.)";

struct Flags {
  std::string state_dir;
  std::string grpc = "127.0.0.1:7070";
  std::string http = "127.0.0.1:7071";
  std::vector<std::string> data_roots;
  std::optional<std::string> cache_limit;
  std::vector<std::string> devices;
  std::optional<std::string> device_memory;
  std::vector<std::string> gpu_disable;
  std::optional<std::string> gpu_reserve;
  std::optional<int> jobs_per_device;
  std::optional<std::string> tls_cert;
  std::optional<std::string> tls_key;
  std::vector<std::string> webhooks;
  std::optional<std::string> webhook_file;
  std::string launcher = "local";
  std::optional<std::string> slurm_listen;
  std::vector<std::string> slurm_options;
  double hang_timeout = kUsualHangTimeout.count();
  double keepalive = kUsualKeepalive.count();
  int32_t member_max_priority = 0;
  bool rebuilds_index = false;
  std::string private_mode;
};

void declare_flags(CLI::App& app, Flags& flags) {
  app.footer(kExamples);
  app.failure_message([](const CLI::App* self, const CLI::Error& error) {
    return without_urls(CLI::FailureMessage::simple(self, error));
  });
  app.get_formatter()->column_width(32);
  app.set_version_flag("--version", "traind " TRAIND_VERSION);
  const auto flag = [&](const char* name, const char* value_name, auto& value, const char* help) {
    return app.add_option(name, value, help)->option_text(value_name);
  };
  flag("--state-dir", "DIR", flags.state_dir, "Where jobs and checkpoints are kept (default $XDG_STATE_HOME/traind)");
  flag("--grpc", "HOST:PORT", flags.grpc, "Where trainctl connects (default 127.0.0.1:7070)");
  flag("--http", "HOST:PORT", flags.http, "Serves REST, the page, /metrics and health (default 127.0.0.1:7071)");
  flag("--data-root", "DIR", flags.data_roots,
       "A folder, or an s3:// or gs:// prefix, that jobs may read; repeatable (default the working directory, unless "
       "that is / or a home)");
  flag("--cache-limit", "BYTES", flags.cache_limit,
       "The disk space for cached data (default $TRAIND_CACHE_LIMIT, else a quarter of what is free)")
      ->envname("TRAIND_CACHE_LIMIT");
  flag("--devices", "LIST", flags.devices,
       "cuda:0,cuda:1 | hip:0 | cpu | cpu:0,cpu:1 (default $TRAIND_DEVICES, else every GPU, else cpu)")
      ->delimiter(',')
      ->envname("TRAIND_DEVICES");
  flag("--device-memory", "BYTES", flags.device_memory, "The most to hand out on each device, such as 8GiB");
  flag("--gpu-disable", "LIST", flags.gpu_disable, "Turn off graphs, cudnn, cudnn-attention, cublaslt or matrix")
      ->delimiter(',')
      ->check(CLI::IsMember(kGpuFeatures));
  flag("--gpu-reserve", "BYTES", flags.gpu_reserve,
       "What each plan leaves for a GPU's driver and libraries (default as measured)");
  flag("--jobs-per-device", "N", flags.jobs_per_device,
       "How many jobs may share a device (default 4 on a GPU, 1 on a CPU)")
      ->check(CLI::Range(1, 1024));
  CLI::Option* certificate =
      flag("--tls-cert", "FILE", flags.tls_cert, "Serve both ports over TLS, with this certificate chain in PEM")
          ->check(CLI::ExistingFile);
  CLI::Option* key =
      flag("--tls-key", "FILE", flags.tls_key, "The certificate's private key in PEM")->check(CLI::ExistingFile);
  certificate->needs(key);
  key->needs(certificate);
  flag("--member-max-priority", "N", flags.member_max_priority,
       "The highest priority that a member may give a job (default 0)")
      ->check(CLI::Range(0, std::numeric_limits<int32_t>::max()));
  flag("--webhook", "NAME=URL", flags.webhooks,
       "Where to post a job that has NAME in `notify` when it ends; repeatable");
  flag("--webhook-file", "FILE", flags.webhook_file,
       "A file with a NAME=URL on each line, which keeps the URLs out of the process list");
  flag("--keepalive", "SECONDS", flags.keepalive, "The longest that a stream or a gRPC call stays silent (default 15)")
      ->check(CLI::Range(0.1, 3600.0));
  flag("--hang-timeout", "SECONDS", flags.hang_timeout,
       "How long a worker may be silent before it is killed (default 60)")
      ->check(CLI::Range(2.0, 1e6));
  app.add_flag("--rebuild-index", flags.rebuilds_index,
               "First add the jobs that the database lacks, from their checkpoints");
  flag("--launcher", "NAME", flags.launcher, "Where jobs train: local (the default), or slurm")
      ->check(CLI::IsMember({"local", "slurm"}));
  flag("--slurm-listen", "HOST:PORT", flags.slurm_listen,
       "Where ranks reach the daemon (default the host of --grpc, on any free port)");
  flag("--slurm-option", "OPTION", flags.slurm_options, "For sbatch, as in --slurm-option=--partition=gpu; repeatable")
      ->allow_extra_args(false);
  app.add_option("--private", flags.private_mode)
      ->check(CLI::IsMember({"idle", "queue"}))
      ->excludes("--grpc", "--http")
      ->group("");
}

fs::path worker_program() { return fs::read_symlink("/proc/self/exe").replace_filename("traind-worker"); }

// Fills in everything but the cache folder, which needs the state directory.
DeviceRequest device_request_from(const Flags& flags) {
  DeviceRequest request{.names = flags.devices, .disabled = flags.gpu_disable};
  if (flags.device_memory) request.memory_cap = parse_bytes(*flags.device_memory);
  if (request.memory_cap == 0) refuse("--device-memory is 0, so no job could run");
  if (flags.gpu_reserve) request.reserve_bytes = parse_bytes(*flags.gpu_reserve);
  return request;
}

// A private daemon's data roots may be single files, or be missing: see data_roots_for() in trainctl.
std::vector<std::string> data_roots_from(const Flags& flags) {
  std::vector<std::string> roots;
  for (const std::string& root : flags.data_roots) {
    if (is_bucket_uri(root)) {
      roots.push_back(about("--data-root", [&] { return BucketUri::parse_plain(root).text(); }));
      continue;
    }
    if (flags.private_mode.empty() && !fs::is_directory(root)) refuse("--data-root: {} is not a folder", root);
    roots.push_back(flags.private_mode.empty() ? fs::canonical(root) : fs::path(root));
  }
  std::ranges::stable_partition(roots, std::not_fn(is_bucket_uri));  // Relative paths start at the first.
  if (roots.empty() && !is_wide_folder(fs::current_path())) roots.push_back(fs::current_path());
  return roots;
}

// Fills in everything but the token and the devices, which need the state directory.
Daemon::Options options_from(const Flags& flags) {
  const bool is_private = !flags.private_mode.empty();
  Daemon::Options options{
      .grpc = Address::parse(is_private ? "127.0.0.1:0" : flags.grpc),
      .http = Address::parse(is_private ? "127.0.0.1:0" : flags.http),
      .member_max_priority = flags.member_max_priority,
      .keepalive = std::chrono::milliseconds(std::llround(flags.keepalive * 1000)),
      .worker_program = worker_program(),
      .scheduler = {.host_bytes = host_memory_bytes(), .jobs_keep_data_roots = is_private},
      .hang_timeout = std::chrono::milliseconds(std::llround(flags.hang_timeout * 1000)),
      .is_private = is_private,
      .trains = flags.private_mode != "idle",
  };
  if (flags.launcher == "slurm") {
    const Address listen = flags.slurm_listen ? Address::parse(*flags.slurm_listen) : Address{options.grpc.host};
    options.slurm = SlurmOptions{listen, flags.slurm_options};
    options.scheduler.uses_cluster = true;
  } else if (flags.slurm_listen || !flags.slurm_options.empty()) {
    refuse("--slurm-listen and --slurm-option need --launcher slurm");
  }
  if (flags.tls_cert) options.tls = TlsIdentity::load(*flags.tls_cert, *flags.tls_key);
  options.webhooks.urls = read_webhooks(flags.webhooks, flags.webhook_file);
  options.scheduler.data_roots = data_roots_from(flags);
  options.base_folder =
      is_private || flags.data_roots.empty() ? fs::current_path() : fs::path(options.scheduler.data_roots[0]);
  return options;
}

// A service's user may have no home, under which workers would keep the hub's models. This comes before any thread.
void cache_hub_without_home(const StateFolder& folder) {
  const std::string home = environment_variable("HOME");
  if ((home.empty() || home == "/") && environment_variable("XDG_CACHE_HOME").empty()) {
    ::setenv("XDG_CACHE_HOME", folder.cache().c_str(), 1);
  }
}

// Makes SIGTERM and SIGINT readable instead of fatal. Threads inherit this, so it comes before any of them.
File catch_stop_signals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);  // If the parent ignored it, workers' exit statuses would be lost.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  const int descriptor = ::signalfd(-1, &signals, SFD_CLOEXEC);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "signalfd");
  return {descriptor, "signals"};
}

bool has_stop_signal(const File& signals) {
  pollfd watched{signals.descriptor(), POLLIN};
  return ::poll(&watched, 1, 0) > 0;
}

void wait_for_stop(const File& signals, bool until_end_of_input) {
  std::array<pollfd, 2> watched{{{signals.descriptor(), POLLIN}, {until_end_of_input ? STDIN_FILENO : -1, POLLIN}}};
  std::array<char, 256> input{};
  do {
    TEMP_FAILURE_RETRY(::poll(watched.data(), watched.size(), -1));
  } while (watched[1].revents != 0 && watched[0].revents == 0 && ::read(STDIN_FILENO, input.data(), input.size()) > 0);
}

void serve(const Flags& flags) {
  ::mallopt(M_MMAP_THRESHOLD, 256 << 10);  // Or each thread's heap would keep the largest buffers that it has had.
  const File signals = catch_stop_signals();
  DeviceRequest request = device_request_from(flags);
  Daemon::Options options = options_from(flags);
  std::optional<int64_t> cache_limit;
  if (flags.cache_limit) cache_limit = about("--cache-limit", [&] { return parse_bytes(*flags.cache_limit); });
  StateFolder folder(flags.state_dir.empty() ? default_state_directory() : fs::path(flags.state_dir), cache_limit);
  if (flags.tls_key) folder.add_secret(*flags.tls_key);
  if (flags.webhook_file && fs::is_regular_file(*flags.webhook_file)) folder.add_secret(*flags.webhook_file);
  cache_hub_without_home(folder);
  // A private daemon may only be answering a query, and does not know what limit the last daemon had.
  if (!options.is_private) folder.trim_cache();
  start_log(options.is_private ? folder.daemon_log() : fs::path());
  request.cache = folder.cache();
  const FoundDevices found = find_devices(request, [&](const internal::ProbeTask& task) {
    return probe_in_worker(options.worker_program, task, kProbeTimeout, [&] { return has_stop_signal(signals); });
  });
  if (has_stop_signal(signals)) return;
  log_devices(found);
  options.scheduler.devices = found.devices;
  options.scheduler.jobs_per_device = flags.jobs_per_device.value_or(found.devices.front().has_gpu() ? kJobsPerGpu : 1);
  for (const std::string& root : options.scheduler.data_roots) log_info("jobs may read {}", root);
  if (options.scheduler.data_roots.empty()) {
    log_warning("jobs may read no files, as {} is or holds a home folder; name your data's folder with --data-root",
                fs::current_path().string());
  }
  options.token = trimmed(environment_variable("TRAIND_TOKEN"));
  if (options.token.empty()) options.token = folder.token();
  if (flags.rebuilds_index) {
    log_info("jobs added to the index from their checkpoints: {}",
             rebuild_index(folder, found.devices.front().gpu().model()));
  }

  const Daemon daemon(folder, options);
  if (options.is_private) {
    std::puts("ready");
    std::fflush(stdout);
  }
  wait_for_stop(signals, options.is_private);
}

int report(const char* message, int status) {
  fmt::print(stderr, "traind: {}\n", message);
  return status;
}

}  // namespace
}  // namespace traind

int main(int argc, char** argv) {
  using namespace traind;
  CLI::App app("Trains the jobs that trainctl submits, each within the memory that its plan promises.", "traind");
  Flags flags;
  declare_flags(app, flags);
  try {
    app.parse(argc, argv);
    serve(flags);
    return EXIT_SUCCESS;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : kBadUsage;
  } catch (const Error& error) {
    const bool usage = error.code() == ErrorCode::kInvalidArgument || error.code() == ErrorCode::kUnimplemented;
    return report(error.what(), usage ? kBadUsage : EXIT_FAILURE);
  } catch (const std::exception& error) {
    return report(error.what(), EXIT_FAILURE);
  }
}
