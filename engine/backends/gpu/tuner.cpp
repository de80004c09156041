#include "engine/backends/gpu/tuner.h"

#include "base/error.h"
#include "engine/backends/gpu/test_bench.h"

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

}  // namespace

// One kind of launch, with its first place in the program.
struct Tuner::Contest {
  const Launch& launch;
  const Addresses& addresses;
  std::string signature;
  std::vector<Candidate> candidates;
  std::string cache_key;
  bool is_decided = false;
  std::shared_ptr<Kernel> library_kernel;  // Null while ours is the best.
};

Tuner::Tuner(Driver& driver, OwnKernels& own_kernels, Transfers& transfers, const BackendOptions& options)
    : driver_(driver),
      own_kernels_(own_kernels),
      transfers_(transfers),
      options_(options),
      cache_(options.cache_folder),
      choices_(options.pinned_choices) {}

std::vector<std::shared_ptr<Kernel>> Tuner::choose(const Program& program, const std::vector<Addresses>& addresses) {
  std::map<std::string, Contest> contests;
  std::vector<const Contest*> contest_of(program.launches.size());
  std::vector<const Launch*> need_our_kernel;
  for (size_t index = 0; index < program.launches.size(); ++index) {
    const Launch& launch = program.launches[index];
    if (launch.op->kind == OpKind::kCollective) continue;
    if (launch.op != &kFused) {
      const std::string signature = signature_of(launch);
      const auto [entry, is_new] = contests.try_emplace(signature, Contest{launch, addresses[index], signature});
      if (is_new) {
        const int64_t workspace = launch.workspace ? program.buffers[*launch.workspace].bytes : 0;
        entry->second.candidates = driver_.candidates(launch, workspace);
        recall(entry->second);
      }
      contest_of[index] = &entry->second;
      if (entry->second.library_kernel) continue;
    }
    need_our_kernel.push_back(&launch);
  }

  own_kernels_.prepare(need_our_kernel);
  for (auto& [signature, contest] : contests) {
    if (!contest.is_decided) hold(contest, program);
  }

  std::vector<std::shared_ptr<Kernel>> kernels;
  for (const Launch& launch : program.launches) {
    const Contest* contest = contest_of[kernels.size()];
    kernels.push_back(contest ? contest->library_kernel : nullptr);
    if (!kernels.back() && launch.op->kind != OpKind::kCollective) kernels.back() = own_kernels_.make(launch);
  }
  return kernels;
}

// Decides without a measurement, if that is possible.
void Tuner::recall(Contest& contest) {
  const auto adopt = [&](const std::string& name) {
    const auto found = std::ranges::find(contest.candidates, name, &Candidate::name);
    if (found != contest.candidates.end()) contest.library_kernel = start(contest, *found);
    contest.is_decided = name == kOwn || contest.library_kernel;
    if (contest.is_decided) choices_[contest.signature] = name;
    return contest.is_decided;
  };
  if (const auto pinned = choices_.extract(contest.signature)) {
    if (adopt(pinned.mapped())) return;
    options_.log(fmt::format("{}: the job's kernel {:?} is no longer available, so results may differ in the last bits",
                             contest.signature, pinned.mapped()));
  }
  if (contest.candidates.empty()) {
    contest.is_decided = true;
    return;
  }
  contest.cache_key =
      fmt::format("choice\n{}\n{}\n{}\n{}", TRAIND_VERSION, driver_.info().name, driver_.identity(), contest.signature);
  for (const Candidate& candidate : contest.candidates) contest.cache_key += "\n" + candidate.name;
  if (const std::optional<std::string> cached = cache_.find(contest.cache_key)) adopt(*cached);
}

void Tuner::hold(Contest& contest, const Program& program) {
  std::string& choice = choices_[contest.signature] = kOwn;
  TestBench bench(driver_, transfers_, program, contest.launch, contest.addresses);
  const std::unique_ptr<Kernel> ours = own_kernels_.make(contest.launch);
  if (!bench.trust(*ours)) {
    options_.log(contest.signature + ": its weights give nothing to check the libraries against, so none is used");
    return;
  }
  double best_seconds = bench.seconds(*ours, options_.capture_graphs);
  for (const Candidate& candidate : contest.candidates) {
    std::unique_ptr<Kernel> kernel = start(contest, candidate);
    if (!kernel) continue;
    if (const std::optional<std::string> difference = bench.find_difference(*kernel)) {
      ++wrong_count_;
      options_.log(fmt::format("{}: {} disagrees with our kernel: {}", contest.signature, candidate.name, *difference));
    } else if (const double seconds = bench.seconds(*kernel, options_.capture_graphs); seconds < best_seconds) {
      best_seconds = seconds;
      choice = candidate.name;
      contest.library_kernel = std::move(kernel);
    }
  }
  ++tuned_count_;
  cache_.store(contest.cache_key, choice);
}

// A library finishes setting itself up in a kernel's first run, which therefore cannot be captured. That run writes
// only temporaries, as no kKernel op has state for an output. Null if the library turns the launch down after all.
std::unique_ptr<Kernel> Tuner::start(const Contest& contest, const Candidate& candidate) {
  std::unique_ptr<Kernel> kernel;
  try {
    kernel = candidate.build();
    kernel->run(contest.addresses);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kResourceExhausted) throw;
    options_.log(fmt::format("{}: {} cannot be used: {}", contest.signature, candidate.name, error.what()));
    return nullptr;
  }
  transfers_.finish();
  return kernel;
}

}  // namespace traind::gpu
