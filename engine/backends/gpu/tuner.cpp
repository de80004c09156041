#include "engine/backends/gpu/tuner.h"

#include <fmt/format.h>

#include <deque>
#include <ranges>

#include "engine/backends/gpu/layers/mma.h"
#include "engine/backends/gpu/steps.h"
#include "engine/backends/gpu/unit.h"

namespace traind::gpu {
namespace {

constexpr std::string_view kOwn = "traind";  // The name of default_kernel() among the choices.

std::string signature_of(const View& view) {
  const Layout& layout = view.layout;
  std::string type = to_string(TensorType{view.dtype, layout.shape});
  if (layout == Layout::dense(layout.shape)) return type;
  return fmt::format("{}+{}*{}", type, layout.offset, to_string(layout.strides));
}

// Jobs store signatures as the keys of their choices, so the format must not change.
std::string signature_of(const Launch& launch) {
  std::string text(launch.op->name);
  for (const View& view : launch.inputs) text += " " + signature_of(view);
  for (const View& view : launch.outputs) text += " >" + signature_of(view);
  return launch.op->describe == nullptr ? text : fmt::format("{} {{{}}}", text, launch.op->describe(launch.attributes));
}

// Names the device and the versions for which a stored choice or exclusion is valid.
std::string identity_of(const Driver& driver) {
  std::string text = fmt::format("{}\n{}\n{}", TRAIND_VERSION, driver.info().name, driver.identity());
  for (const Library& library : driver.libraries()) {
    if (library.candidates) text += fmt::format("\n{} {}", library.name, library.version);
  }
  return text;
}

struct TimedKernel {
  std::string name;
  std::unique_ptr<Kernel> kernel;
  double seconds;
};

// A rough time may include up to 100 us of launch latency.
bool may_beat(double rough_seconds, double best_seconds) { return rough_seconds < 2 * best_seconds + 100e-6; }

}  // namespace

// The tuning of one launch signature, which runs in the buffers of its first launch in the program.
struct Tuner::Tuning {
  Launch launch;
  Addresses addresses;
  std::string signature;
  int64_t workspace_bytes;
  std::optional<Recipe> matrix;
  std::string cache_key;
  std::string pinned;  // The names of the pinned and the cached choice, or empty.
  std::string cached;
  std::string cached_rejection;  // Every job reports it.
  Tuning* product = nullptr;     // Of the bare product, if the launch has fused passes around one.
  bool is_needed = false;        // A bare product is not, where only a kernel that carries its passes runs it.
  bool is_decided = false;
  std::shared_ptr<Kernel> winner;  // Null while the default kernel is the best.
  std::string rejection;           // The last library or kernel that was rejected, and why.
  bool is_complete = true;         // Whether every working library was asked and had memory. If not, nothing is cached.
};

Tuner::Tuner(BenchTools tools, const Target& target, const BackendOptions& options)
    : tools_(tools),
      target_(target),
      options_(options),
      identity_(identity_of(tools.driver)),
      matrix_name_("traind-matrix:" + tools.driver.info().architecture),
      cache_(options.cache_folder, "choices"),
      exclusions_(options.cache_folder, identity_),
      choices_(options.pinned_choices) {}

std::vector<std::shared_ptr<Kernel>> Tuner::choose(const Program& program, const std::vector<Addresses>& addresses) {
  tools_.transfers.finish();  // An error from earlier work must not be blamed on a library.
  Tunings tunings;
  std::vector<const Tuning*> tuning_of(program.launches.size());
  std::vector<const Launch*> passes;
  for (size_t index = 0; index < program.launches.size(); ++index) {
    const Launch& launch = program.launches[index];
    if (launch.op->kind == OpKind::kCollective) continue;
    if (is_only_passes(launch)) {
      passes.push_back(&launch);
      continue;
    }
    const int64_t workspace = launch.workspace ? program.buffers[*launch.workspace].bytes : 0;
    Tuning& tuning = tuning_for(tunings, launch, addresses[index], workspace);
    tuning.is_needed = true;
    tuning_of[index] = &tuning;
    const Step* const product = product_step(launch);
    if (product == nullptr || tuning.product != nullptr) continue;
    const auto& compound = launch.get<Compound>();
    tuning.product =
        &tuning_for(tunings, step_launch(launch, *product), step_addresses(compound, *product, addresses[index]),
                    target_.workspace_bytes(product->launch));
    for (const Step& step : compound.steps) {
      if (&step != product) passes.push_back(&step.launch);
    }
  }

  // Kernels are cached in batches. These two kinds get their own, whose keys do not depend on who wins.
  tools_.own_kernels.prepare(passes);
  std::vector<const Recipe*> matrix_kernels;
  for (const auto& [signature, tuning] : tunings) {
    if (tuning.matrix) matrix_kernels.push_back(&*tuning.matrix);
  }
  compile_in_batches(matrix_kernels);
  decide(tunings, program);

  std::vector<std::shared_ptr<Kernel>> kernels;
  for (const Launch& launch : program.launches) {
    if (const Tuning* const tuning = tuning_of[kernels.size()]) {
      kernels.push_back(tuning->winner ? tuning->winner : default_kernel(*tuning));
    } else {
      kernels.push_back(launch.op->kind == OpKind::kCollective ? nullptr : tools_.own_kernels.make(launch));
    }
  }
  return kernels;
}

// Products with passes recall their choice before the other launches, and are benchmarked after them.
void Tuner::decide(Tunings& tunings, const Program& program) {
  std::deque<Tuning*> needed;
  for (auto& [signature, tuning] : tunings) {
    if (tuning.product == nullptr) continue;
    tuning.is_decided = recall(tuning);
    tuning.product->is_needed |= !tuning.winner;
    needed.push_back(&tuning);
  }
  for (auto& [signature, tuning] : tunings | std::views::reverse) {
    if (tuning.product != nullptr || !tuning.is_needed) continue;
    tuning.is_decided = recall(tuning);
    needed.push_front(&tuning);
  }

  std::vector<const Launch*> need_plain_kernel;
  for (const Tuning* tuning : needed) {
    if (!tuning->is_decided || (!tuning->winner && tuning->product == nullptr))
      need_plain_kernel.push_back(&tuning->launch);
  }
  tools_.own_kernels.prepare(need_plain_kernel);
  for (Tuning* tuning : needed) {
    if (!tuning->is_decided) benchmark(*tuning, program);
  }
}

// The plain kernel or, for a product with passes, the steps one by one on the bare product's winner.
std::unique_ptr<Kernel> Tuner::default_kernel(const Tuning& tuning) {
  if (tuning.product == nullptr || !tuning.product->winner) return tools_.own_kernels.make(tuning.launch);
  const auto& compound = tuning.launch.get<Compound>();
  std::vector<std::shared_ptr<Kernel>> kernels;
  kernels.reserve(compound.steps.size());
  for (const Step& step : compound.steps) {
    kernels.push_back(step.launch.op == &kFused ? tools_.own_kernels.make(step.launch) : tuning.product->winner);
  }
  return make_steps_kernel(compound, std::move(kernels));
}

void Tuner::compile_matrix_kernels(std::span<const Launch* const> launches) {
  std::deque<Recipe> recipes;
  std::vector<const Recipe*> wanted;
  const auto add = [&](const Launch& launch) {
    if (auto recipe = matrix_recipe_for(launch)) wanted.push_back(&recipes.emplace_back(std::move(*recipe)));
  };
  for (const Launch* launch : launches) {
    add(*launch);
    if (const Step* const product = product_step(*launch)) add(product->launch);
  }
  compile_in_batches(wanted);
}

Tuner::Tuning& Tuner::tuning_for(Tunings& tunings, const Launch& launch, const Addresses& addresses,
                                 int64_t workspace_bytes) {
  const std::string signature = signature_of(launch);
  if (const auto known = tunings.find(signature); known != tunings.end()) return known->second;
  Tuning tuning{launch, addresses, signature, workspace_bytes, matrix_recipe_for(launch)};
  tuning.cache_key =
      fmt::format("{}\n{}\n{}\n{}", identity_, fmt::join(options_.disabled, ","), signature, workspace_bytes);
  if (tuning.matrix) {
    for (const Dispatch& dispatch : tuning.matrix->dispatches) tuning.cache_key += "\n" + digest(dispatch.source);
    if (options_.prefers_matrix) tuning.pinned = matrix_name_;
  }
  if (const auto pinned = choices_.find(tuning.signature); pinned != choices_.end()) tuning.pinned = pinned->second;
  if (const std::optional<std::string> cached = cache_.find(tuning.cache_key)) {
    const size_t line_end = cached->find('\n');
    tuning.cached = cached->substr(0, line_end);
    tuning.cached_rejection = cached->substr(line_end + 1);
  }
  return tunings.emplace(signature, std::move(tuning)).first->second;
}

std::optional<Recipe> Tuner::matrix_recipe_for(const Launch& launch) const {
  return options_.disabled.contains("matrix") ? std::nullopt : matrix_recipe(launch, tools_.driver.info());
}

// If a batch fails, each kernel is compiled as its candidate is built, and only the one at fault is excluded.
void Tuner::compile_in_batches(const std::vector<const Recipe*>& recipes) {
  try {
    tools_.own_kernels.prepare(recipes);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kResourceExhausted) throw;
    const std::string_view message = error.what();
    options_.log(std::string(message));
    options_.warn(fmt::format("matrix kernels are compiled one by one, as {}", message.substr(0, message.find('\n'))));
  }
}

// Adopts the pinned or the cached choice. Returns false if the launch must be benchmarked.
bool Tuner::recall(Tuning& tuning) {
  if (!tuning.pinned.empty()) {
    // The job may have begun with another release's matrix kernel, or on another machine.
    const bool is_unchecked = tuning.cached != matrix_name_ && !checked_.contains(tuning.signature);
    if (tuning.pinned == matrix_name_ && tuning.matrix && is_unchecked) return false;
    if (adopt(tuning, tuning.pinned)) return true;
    give_up_pinned(tuning);
  }
  if (tuning.cached.empty() || !adopt(tuning, tuning.cached)) return false;
  if (!tuning.cached_rejection.empty()) report(tuning, tuning.cached_rejection);
  return true;
}

void Tuner::give_up_pinned(Tuning& tuning) {
  const std::string name = std::exchange(tuning.pinned, {});
  if (choices_.erase(tuning.signature) == 0) return;  // It was only preferred.
  options_.log(fmt::format("{}: the job's kernel {:?} is no longer available", tuning.signature, name));
  options_.warn("kernels that the job began with are no longer available, so results may differ in the last bits");
}

bool Tuner::adopt(Tuning& tuning, const std::string& name) {
  if (name != kOwn) {
    const std::vector<Candidate> offered = candidates_for(tuning, std::bind_front(std::equal_to(), name));
    if (offered.empty()) return false;
    if (const auto error = attempt(tuning, name, [&] { tuning.winner = start(tuning, offered[0]); })) {
      exclude(tuning, name, *error);
      return false;
    }
  }
  choices_[tuning.signature] = name;
  return true;
}

void Tuner::benchmark(Tuning& tuning, const Program& program) {
  TestBench bench(tools_, program, tuning.launch, tuning.addresses, tuning.workspace_bytes);
  try {
    if (!tuning.pinned.empty()) confirm_pinned(tuning, bench);
    if (!tuning.winner) race(tuning, bench);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kResourceExhausted) bench.restore_state();  // Other errors end the process.
    throw;
  }
  bench.restore_state();
}

// Adopts the pinned matrix kernel if it passes its check.
void Tuner::confirm_pinned(Tuning& tuning, TestBench& bench) {
  const std::vector<Candidate> offered = candidates_for(tuning, std::bind_front(std::equal_to(), matrix_name_));
  if (!offered.empty() && bench.trust(*tools_.own_kernels.make(tuning.launch))) {
    const auto error = attempt(tuning, matrix_name_, [&] { tuning.winner = start_checked(tuning, bench, offered[0]); });
    if (!error) {
      choices_[tuning.signature] = matrix_name_;
      return;
    }
    exclude(tuning, matrix_name_, *error);
  }
  tuning.matrix.reset();
  give_up_pinned(tuning);
}

void Tuner::race(Tuning& tuning, TestBench& bench) {
  const std::vector<Candidate> candidates = candidates_for(tuning, [](const std::string&) { return true; });
  choices_[tuning.signature] = kOwn;
  if (candidates.empty()) {
    const bool has_asked = tuning.product == nullptr && !tools_.driver.libraries().empty();
    if (has_asked) options_.log(tuning.signature + ": no library has a kernel for it");
    return;
  }

  TimedKernel ours{std::string(kOwn), tools_.own_kernels.make(tuning.launch)};
  if (!bench.trust(*ours.kernel)) {
    options_.log(tuning.signature + ": its weights give nothing to check the candidates against, so none is used");
    return;
  }
  ours.seconds = bench.rough_seconds();
  tools_.recorder.record([&] { ours.kernel->run(tuning.addresses); });  // If graphs fail, no candidate is to blame.
  const bool is_timed = tuning.product != nullptr;
  if (is_timed) {
    ours.kernel = default_kernel(tuning);
    ours.seconds = bench.seconds(*ours.kernel, /*is_trusted=*/true);
  }

  std::vector<TimedKernel> timed;
  double best_seconds = ours.seconds;
  for (const Candidate& candidate : candidates) {
    const std::optional<Error> error = attempt(tuning, candidate.name, [&] {
      std::unique_ptr<Kernel> kernel = start_checked(tuning, bench, candidate);
      const double rough = bench.rough_seconds();
      const double seconds = may_beat(rough, best_seconds) ? bench.seconds(*kernel, /*is_trusted=*/false) : rough;
      best_seconds = std::min(best_seconds, seconds);
      timed.push_back({candidate.name, std::move(kernel), seconds});
    });
    if (error) exclude(tuning, candidate.name, *error);
  }
  if (!is_timed && !timed.empty() && may_beat(ours.seconds, best_seconds)) {
    ours.seconds = bench.seconds(*ours.kernel, /*is_trusted=*/true);
  }
  timed.insert(timed.begin(), std::move(ours));
  std::ranges::stable_sort(timed, {}, &TimedKernel::seconds);

  std::vector<std::string> times;
  times.reserve(timed.size());
  for (const TimedKernel& each : timed) times.push_back(fmt::format("{} {:.1f} us", each.name, each.seconds * 1e6));
  options_.log(fmt::format("tuned {}: {}", tuning.signature, fmt::join(times, ", ")));
  ++tuned_count_;
  TimedKernel& winner = timed.front();
  choices_[tuning.signature] = winner.name;
  if (winner.name != kOwn) tuning.winner = std::move(winner.kernel);
  if (tuning.is_complete) cache_.store(tuning.cache_key, winner.name + "\n" + tuning.rejection);
}

std::vector<Candidate> Tuner::candidates_for(Tuning& tuning, const Wanted& wanted) {
  std::vector<Candidate> result;
  const Wanted allowed = [&](const std::string& name) { return wanted(name) && !is_excluded(tuning, name); };
  if (tuning.matrix && tuning.matrix->workspace_bytes <= tuning.workspace_bytes && allowed(matrix_name_)) {
    result.push_back({matrix_name_, [&] { return tools_.own_kernels.make(*tuning.matrix); }});
  }
  if (tuning.product != nullptr) return result;
  for (const Library& library : tools_.driver.libraries()) {
    if (!library.candidates || is_excluded(tuning, library.name)) continue;
    const std::optional<Error> error = attempt(tuning, library.name, [&] {
      std::ranges::move(library.candidates(tuning.launch, tuning.workspace_bytes, allowed), std::back_inserter(result));
    });
    if (!error) continue;
    tuning.is_complete = false;
    report(tuning, fmt::format("{} offers no kernel: {}", library.name, error->what()));
  }
  return result;
}

// A library finishes setting itself up in a kernel's first run, which therefore cannot be captured. That run writes
// only temporaries, as no kKernel op has state for an output.
std::unique_ptr<Kernel> Tuner::start(const Tuning& tuning, const Candidate& candidate) {
  std::unique_ptr<Kernel> kernel = candidate.build();
  kernel->run(tuning.addresses);
  tools_.transfers.finish();
  return kernel;
}

std::unique_ptr<Kernel> Tuner::start_checked(const Tuning& tuning, TestBench& bench, const Candidate& candidate) {
  std::unique_ptr<Kernel> kernel = start(tuning, candidate);
  if (const auto difference = bench.find_difference(*kernel)) {
    fail(ErrorCode::kDataLoss, "it disagrees with traind's kernel: {}", *difference);
  }
  if (candidate.name == matrix_name_) checked_.insert(tuning.signature);
  return kernel;
}

// Runs `work`, which calls the library or kernel `suspect`, on an idle device. Returns any recoverable error.
std::optional<Error> Tuner::attempt(const Tuning& tuning, const std::string& suspect,
                                    const std::function<void()>& work) {
  const Exclusions::Watch watch(exclusions_, tuning.launch.op->name, suspect, [&](const std::string& fault) {
    options_.abandon(exclude_from_op(tuning, suspect, fault));
  });
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kResourceExhausted) throw;  // The job waits for memory, rather than run slowly.
    try {
      tools_.transfers.finish();
    } catch (const Error&) {
      throw RestartNeeded(exclude_from_op(tuning, suspect, fmt::format("it spoilt the context: {}", error.what())));
    }
    return error;
  }
}

std::string Tuner::exclude_from_op(const Tuning& tuning, const std::string& suspect, std::string_view reason) const {
  exclusions_.add(tuning.launch.op->name, suspect, reason);
  return fmt::format("{} is excluded from {}: {}", suspect, tuning.launch.op->name, reason);
}

void Tuner::exclude(Tuning& tuning, const std::string& name, const Error& error) {
  if (error.code() == ErrorCode::kUnimplemented) {  // A library may turn a launch down at the last moment.
    options_.log(fmt::format("{}: {} cannot be used: {}", tuning.signature, name, error.what()));
    return;
  }
  ++wrong_count_;
  if (error.code() != ErrorCode::kDataLoss && tools_.driver.is_nearly_full()) {
    tuning.is_complete = false;
  } else {
    exclusions_.add(tuning.signature, name, error.what());
  }
  report(tuning, fmt::format("{} is excluded: {}", name, error.what()));
}

bool Tuner::is_excluded(Tuning& tuning, const std::string& name) {
  std::optional<std::string> reason = exclusions_.find(tuning.signature, name);
  if (!reason) reason = exclusions_.find(tuning.launch.op->name, name);
  if (reason) report(tuning, fmt::format("{} is excluded: {}", name, *reason));
  return reason.has_value();
}

// Logs every rejection, and warns only of the first for each op.
void Tuner::report(Tuning& tuning, const std::string& rejection) {
  tuning.rejection = rejection;
  options_.log(fmt::format("{}: {}", tuning.signature, rejection));
  if (!warned_of_.emplace(tuning.launch.op->name).second) return;
  options_.warn(fmt::format("{} may run slower than it should, as {}", tuning.launch.op->name, rejection));
}

}  // namespace traind::gpu
