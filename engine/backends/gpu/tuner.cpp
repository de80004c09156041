#include "engine/backends/gpu/tuner.h"

#include <fmt/format.h>

namespace traind::gpu {
namespace {

constexpr std::string_view kOwn = "traind";  // The name of our kernel among the choices.

// Jobs store these as the keys of their choices.
std::string signature_of(const Launch& launch) {
  std::string text(launch.op->name);
  for (const auto& [buffer, dtype, layout] : launch.inputs) {
    text += " " + to_string(TensorType{dtype, layout.shape});
    if (layout != Layout::dense(layout.shape)) text += fmt::format("+{}*{}", layout.offset, to_string(layout.strides));
  }
  for (const View& view : launch.outputs) text += " >" + to_string(TensorType{view.dtype, view.layout.shape});
  return launch.op->describe == nullptr ? text : fmt::format("{} {{{}}}", text, launch.op->describe(launch.attributes));
}

// All that a stored choice or exclusion holds for.
std::string identity_of(const Driver& driver) {
  std::string text = fmt::format("{}\n{}\n{}", TRAIND_VERSION, driver.info().name, driver.identity());
  for (const Library& library : driver.libraries()) {
    if (library.candidates) text += fmt::format("\n{} {}", library.name, library.version);
  }
  return text;
}

struct Entrant {
  std::string name;
  std::unique_ptr<Kernel> kernel;
  double seconds;
};

// A rough time may include this much of the host's delay.
bool may_beat(double rough_seconds, double best_seconds) { return rough_seconds < 2 * best_seconds + 100e-6; }

}  // namespace

// One kind of launch, with its first place in the program.
struct Tuner::Contest {
  const Launch& launch;
  const Addresses& addresses;
  std::string signature;
  int64_t workspace_bytes;
  std::string cache_key;
  bool is_decided = false;
  std::shared_ptr<Kernel> library_kernel;  // Null while ours is the best.
  std::string dropout;                     // The last library or kernel that dropped out, and why.
  bool is_fair = true;  // Every library that works was asked, and had room. Else no winner is stored.
};

Tuner::Tuner(BenchTools tools, const BackendOptions& options)
    : tools_(tools),
      options_(options),
      identity_(identity_of(tools.driver)),
      cache_(options.cache_folder, "choices"),
      exclusions_(options.cache_folder, identity_),
      choices_(options.pinned_choices) {}

std::vector<std::shared_ptr<Kernel>> Tuner::choose(const Program& program, const std::vector<Addresses>& addresses) {
  tools_.transfers.finish();  // No library is to be blamed for earlier work.
  std::map<std::string, Contest> contests;
  std::vector<const Contest*> contest_of(program.launches.size());
  std::vector<const Launch*> fused;
  std::vector<const Launch*> need_our_kernel;
  for (size_t index = 0; index < program.launches.size(); ++index) {
    const Launch& launch = program.launches[index];
    if (launch.op->kind == OpKind::kCollective) continue;
    if (launch.op == &kFused) {
      fused.push_back(&launch);
      continue;
    }
    const std::string signature = signature_of(launch);
    const int64_t workspace = launch.workspace ? program.buffers[*launch.workspace].bytes : 0;
    const auto [entry, is_new] =
        contests.try_emplace(signature, Contest{launch, addresses[index], signature, workspace});
    if (is_new) entry->second.is_decided = recall(entry->second);
    contest_of[index] = &entry->second;
    if (!entry->second.library_kernel) need_our_kernel.push_back(&launch);
  }

  // Kernels are cached in batches. Those of the fused ones must not change once the libraries have won some layers.
  tools_.own_kernels.prepare(fused);
  tools_.own_kernels.prepare(need_our_kernel);
  for (auto& [signature, contest] : contests) {
    if (!contest.is_decided) race(contest, program);
  }

  std::vector<std::shared_ptr<Kernel>> kernels;
  for (const Launch& launch : program.launches) {
    const Contest* contest = contest_of[kernels.size()];
    kernels.push_back(contest ? contest->library_kernel : nullptr);
    if (!kernels.back() && launch.op->kind != OpKind::kCollective) kernels.back() = tools_.own_kernels.make(launch);
  }
  return kernels;
}

// Decides without a measurement, if that is possible.
bool Tuner::recall(Contest& contest) {
  if (const auto pinned = choices_.extract(contest.signature)) {
    if (adopt(contest, pinned.mapped())) return true;
    options_.log(fmt::format("{}: the job's kernel {:?} is no longer available", contest.signature, pinned.mapped()));
    options_.warn("kernels that the job began with are no longer available, so results may differ in the last bits");
  }
  contest.cache_key = fmt::format("{}\n{}\n{}\n{}", identity_, fmt::join(options_.disabled, ","), contest.signature,
                                  contest.workspace_bytes);
  const std::optional<std::string> cached = cache_.find(contest.cache_key);
  if (!cached) return false;
  const size_t line_end = cached->find('\n');  // The winner, and then who dropped out, of which every job is told.
  if (!adopt(contest, cached->substr(0, line_end))) return false;
  if (line_end + 1 < cached->size()) report(contest, cached->substr(line_end + 1));
  return true;
}

bool Tuner::adopt(Contest& contest, const std::string& name) {
  if (name != kOwn) {
    const std::vector<Candidate> offered = ask_libraries(contest, std::bind_front(std::equal_to(), name));
    if (offered.empty()) return false;
    if (const auto error = attempt(contest, name, [&] { contest.library_kernel = start(contest, offered[0]); })) {
      exclude(contest, name, *error);
      return false;
    }
  }
  choices_[contest.signature] = name;
  return true;
}

void Tuner::race(Contest& contest, const Program& program) {
  const std::vector<Candidate> candidates = ask_libraries(contest, [](const std::string&) { return true; });
  choices_[contest.signature] = kOwn;
  if (candidates.empty()) {
    if (!tools_.driver.libraries().empty()) options_.log(contest.signature + ": no library has a kernel for it");
    return;
  }

  TestBench bench(tools_, program, contest.launch, contest.addresses);
  Entrant ours{std::string(kOwn), tools_.own_kernels.make(contest.launch)};
  if (!bench.trust(*ours.kernel)) {
    options_.log(contest.signature + ": its weights give nothing to check the libraries against, so none is used");
    return;
  }
  ours.seconds = bench.rough_seconds();
  tools_.recorder.record([&] { ours.kernel->run(contest.addresses); });  // If graphs fail, no candidate is to blame.

  std::vector<Entrant> entrants;
  double best_seconds = ours.seconds;
  for (const Candidate& candidate : candidates) {
    const std::optional<Error> error = attempt(contest, candidate.name, [&] {
      std::unique_ptr<Kernel> kernel = start(contest, candidate);
      if (const auto difference = bench.find_difference(*kernel)) {
        fail(ErrorCode::kDataLoss, "it disagrees with traind's kernel: {}", *difference);
      }
      const double rough = bench.rough_seconds();
      const double seconds = may_beat(rough, best_seconds) ? bench.seconds(*kernel, /*is_trusted=*/false) : rough;
      best_seconds = std::min(best_seconds, seconds);
      entrants.push_back({candidate.name, std::move(kernel), seconds});
    });
    if (error) exclude(contest, candidate.name, *error);
  }
  if (!entrants.empty() && may_beat(ours.seconds, best_seconds)) {
    ours.seconds = bench.seconds(*ours.kernel, /*is_trusted=*/true);
  }
  entrants.insert(entrants.begin(), std::move(ours));
  std::ranges::stable_sort(entrants, {}, &Entrant::seconds);

  std::vector<std::string> times;
  times.reserve(entrants.size());
  for (const Entrant& each : entrants) times.push_back(fmt::format("{} {:.1f} us", each.name, each.seconds * 1e6));
  options_.log(fmt::format("tuned {}: {}", contest.signature, fmt::join(times, ", ")));
  ++tuned_count_;
  Entrant& winner = entrants.front();
  choices_[contest.signature] = winner.name;
  if (winner.name != kOwn) contest.library_kernel = std::move(winner.kernel);
  if (contest.is_fair) cache_.store(contest.cache_key, winner.name + "\n" + contest.dropout);
}

std::vector<Candidate> Tuner::ask_libraries(Contest& contest, const Wanted& wanted) {
  std::vector<Candidate> result;
  const Wanted allowed = [&](const std::string& name) { return wanted(name) && !is_excluded(contest, name); };
  for (const Library& library : tools_.driver.libraries()) {
    if (!library.candidates || is_excluded(contest, library.name)) continue;
    const std::optional<Error> error = attempt(contest, library.name, [&] {
      std::ranges::move(library.candidates(contest.launch, contest.workspace_bytes, allowed),
                        std::back_inserter(result));
    });
    if (!error) continue;
    contest.is_fair = false;
    report(contest, fmt::format("{} offers no kernel: {}", library.name, error->what()));
  }
  return result;
}

// A library finishes setting itself up in a kernel's first run, which therefore cannot be captured. That run writes
// only temporaries, as no kKernel op has state for an output.
std::unique_ptr<Kernel> Tuner::start(const Contest& contest, const Candidate& candidate) {
  std::unique_ptr<Kernel> kernel = candidate.build();
  kernel->run(contest.addresses);
  tools_.transfers.finish();
  return kernel;
}

// Runs `work`, which uses the suspect, on an idle device. Returns its error, if the context has survived that.
std::optional<Error> Tuner::attempt(const Contest& contest, const std::string& suspect,
                                    const std::function<void()>& work) {
  const Exclusions::Watch watch(exclusions_, contest.launch.op->name, suspect, [&](const std::string& fault) {
    options_.abandon(exclude_from_op(contest, suspect, fault));
  });
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kResourceExhausted) throw;  // The job waits for memory, rather than run slowly.
    try {
      tools_.transfers.finish();
    } catch (const Error&) {
      throw RestartNeeded(exclude_from_op(contest, suspect, fmt::format("it spoilt the context: {}", error.what())));
    }
    return error;
  }
}

std::string Tuner::exclude_from_op(const Contest& contest, const std::string& suspect, std::string_view reason) const {
  exclusions_.add(contest.launch.op->name, suspect, reason);
  return fmt::format("{} is excluded from {}: {}", suspect, contest.launch.op->name, reason);
}

void Tuner::exclude(Contest& contest, const std::string& name, const Error& error) {
  if (error.code() == ErrorCode::kUnimplemented) {  // A library may turn a launch down at the last moment.
    options_.log(fmt::format("{}: {} cannot be used: {}", contest.signature, name, error.what()));
    return;
  }
  ++wrong_count_;
  if (error.code() != ErrorCode::kDataLoss && tools_.driver.is_nearly_full()) {
    contest.is_fair = false;
  } else {
    exclusions_.add(contest.signature, name, error.what());
  }
  report(contest, fmt::format("{} is excluded: {}", name, error.what()));
}

bool Tuner::is_excluded(Contest& contest, const std::string& name) {
  std::optional<std::string> reason = exclusions_.find(contest.signature, name);
  if (!reason) reason = exclusions_.find(contest.launch.op->name, name);
  if (reason) report(contest, fmt::format("{} is excluded: {}", name, *reason));
  return reason.has_value();
}

// The log gets every case, and the warnings the first of each op.
void Tuner::report(Contest& contest, const std::string& dropout) {
  contest.dropout = dropout;
  options_.log(fmt::format("{}: {}", contest.signature, dropout));
  if (!warned_of_.emplace(contest.launch.op->name).second) return;
  options_.warn(fmt::format("{} may run slower than it should, as {}", contest.launch.op->name, dropout));
}

}  // namespace traind::gpu
