// The stages of combine() that turn fused passes into other fused passes.

#include <fmt/format.h>

#include <unordered_map>

#include "engine/backends/gpu/combine/combine.h"
#include "engine/backends/gpu/combine/dependencies.h"
#include "engine/backends/gpu/combine/pass_builder.h"
#include "engine/backends/gpu/fused/mapping.h"
#include "engine/memory/lifetimes.h"

namespace traind::gpu {
namespace {

// Work moves past at most this many convolutions or the like, so no tensor lives much longer for it.
constexpr int kMostLayersPassed = 2;

const Shape& domain_of(const Launch& pass) { return pass.get<FusedKernel>().domain; }
int64_t count_of(const View& view) { return view.layout.shape.count(); }

bool is_free_pass(const Launch& launch, const std::set<BufferId>& on_load) {
  return is_pass(launch) && !launch.outputs.empty() && !on_load.contains(launch.outputs[0].buffer);
}

bool is_near(const Program& program, int first, int last) {
  return layers_between(program, first, last, kMostLayersPassed + 1) <= kMostLayersPassed;
}

// Gives equal numbers to the registers that have equal bits, across a program's passes.
class ValueNumbers {
 public:
  explicit ValueNumbers(const Program& program) : program_(program), versions_(program.buffers.size()) {}

  std::vector<int> of(const Launch& pass) {
    std::vector<int> numbers;
    for (const auto& [op, arguments, input, constant] : pass.get<FusedKernel>().instructions) {
      std::string key = fmt::format("{} {}", static_cast<int>(op), constant);
      for (const int argument : arguments) key += fmt::format(" {}", numbers[argument]);
      if (op == ScalarOp::kLoad) {
        const auto& [buffer, dtype, layout] = pass.inputs[input];
        key += fmt::format(" {}.{} {}+{}", buffer, versions_[buffer], to_string(layout.strides_over(domain_of(pass))),
                           layout.offset);
      }
      if (arguments.empty()) key += to_string(domain_of(pass));
      numbers.push_back(numbers_.try_emplace(std::move(key), static_cast<int>(numbers_.size())).first->second);
    }
    return numbers;
  }

  // Only state and the buckets of collectives are written twice.
  void note_writes(const Launch& launch) {
    for (const View& view : launch.outputs) {
      const bool is_state = program_.buffers[view.buffer].kind == BufferKind::kState;
      if (is_state || launch.op->kind == OpKind::kCollective) ++versions_[view.buffer];
    }
  }

 private:
  const Program& program_;
  std::vector<int> versions_;  // By buffer.
  std::unordered_map<std::string, int> numbers_;
};

// A pass that only reduces one tensor joins the pass that writes it, as a bias's gradient does a layer norm's.
void reduce_at_stores(Program& program, const std::set<BufferId>& on_load) {
  const std::vector<Users> users = find_users(program);
  for (int index = 0; index < std::ssize(program.launches); ++index) {
    Launch& reader = program.launches[index];
    if (!is_free_pass(reader, on_load) || reader.inputs.size() != 1 || !reduced_shape(reader)) continue;
    const View& tensor = reader.inputs[0];
    const std::vector<int>& writers = users[tensor.buffer].writers;
    const auto is_large = [&](const View& view) { return count_of(view) == count_of(tensor); };
    if (writers.size() != 1 || writers[0] > index || std::ranges::any_of(reader.outputs, is_large)) continue;
    Launch& writer = program.launches[writers[0]];
    if (!is_free_pass(writer, on_load) || domain_of(writer) != domain_of(reader)) continue;
    const Store* const store = find_plain_store(writer, tensor);
    const bool reduces_alike = reduced_shape(writer).value_or(*reduced_shape(reader)) == reduced_shape(reader);
    // A value that is stored in 16 bits is not the one in the register.
    if (store == nullptr || tensor.dtype != DType::kF32 || !reduces_alike ||
        !writes_only_temporaries(program, reader) || !is_near(program, writers[0], index) ||
        !can_move(program, index, writers[0])) {
      continue;
    }
    PassBuilder builder(domain_of(writer));
    const int value = builder.add_whole(writer)[store->source];
    builder.add_whole(reader, [&](const View&) { return value; });
    if (Launch merged = builder.finish(writer.label); is_of_bounded_size(merged)) {
      writer = std::move(merged);
      remove(reader);
    }
  }
  sweep(program);
}

// A pass that derives a tensor for one layer joins a later pass that reads the same source, and the layer follows that.
// So a GELU's output, for the next weight's gradient, comes with the GELU's own gradient.
void derive_with_next_reader(Program& program, const std::set<BufferId>& on_load) {
  const std::vector<Users> users = find_users(program);
  std::vector<int> order;
  std::multimap<int, int> followers;  // The layers that move, by the pass that they now follow.
  std::vector<bool> has_moved(program.launches.size());
  for (int index = 0; index < std::ssize(program.launches); ++index) {
    Launch& early = program.launches[index];
    if (!has_moved[index]) order.push_back(index);
    for (auto [entry, end] = followers.equal_range(index); entry != end; ++entry) order.push_back(entry->second);
    if (!is_free_pass(early, on_load) || early.inputs.size() != 1 || early.outputs.size() != 1 ||
        early.bytes() < kSmallBytes || reduced_shape(early) || !is_whole_temporary(program, early.outputs[0])) {
      continue;
    }
    const std::vector<int>& layers = users[early.outputs[0].buffer].readers;
    const std::vector<int>& readers = users[early.inputs[0].buffer].readers;
    const auto next = std::ranges::upper_bound(readers, index);
    if (layers.size() != 1 || next == readers.end() || layers[0] > *next || has_moved[layers[0]]) continue;
    Launch& late = program.launches[*next];
    const Launch& layer = program.launches[layers[0]];
    const bool is_plain_layer = !is_pass(layer) && layer.op->kind == OpKind::kKernel;
    const bool passes_a_follower = followers.lower_bound(index) != followers.end();
    if (!is_plain_layer || passes_a_follower || !is_free_pass(late, on_load) || domain_of(late) != domain_of(early) ||
        std::ranges::count(late.inputs, early.inputs[0]) == 0 || conflict(early, late) ||
        !is_near(program, index, *next) || !can_move(program, layers[0], *next + 1) ||
        users[early.inputs[0].buffer].writers.size() != 1 || users[early.inputs[0].buffer].writers[0] > index) {
      continue;
    }
    PassBuilder builder(domain_of(late));
    builder.add_whole(late);
    builder.add_whole(early);
    if (Launch merged = builder.finish(late.label); is_of_bounded_size(merged)) {
      late = std::move(merged);
      remove(early);
      has_moved[layers[0]] = true;
      followers.emplace(*next, layers[0]);
    }
  }
  std::vector<Launch> launches;
  launches.reserve(order.size());
  for (const int index : order) launches.push_back(std::move(program.launches[index]));
  program.launches = std::move(launches);
  sweep(program);
}

class Inliner {
 public:
  explicit Inliner(Program& program) : program_(program), users_(find_users(program)) {}

  void inline_into(int index) {
    Launch& pass = program_.launches[index];
    const PassShape shape(pass);
    const bool is_small = pass.bytes() < kSmallBytes;
    if (is_small && !writes_only_temporaries(program_, pass)) return;  // It can wait, as nothing waits for it.

    PassBuilder builder(domain_of(pass));
    bool has_changed = false;
    builder.add_whole(pass, [&](const View& view) -> std::optional<int> {
      // The arithmetic must be done once for a column or for a vector, and not for each element.
      constexpr int64_t kLeastReuse = 16;
      const auto input = static_cast<int>(std::ranges::find(pass.inputs, view) - pass.inputs.begin());
      const bool is_shared = !shape.rows.moves(input) || shape.accesses[input].count == 1;
      const bool is_reused = is_shared && count_of(view) * kLeastReuse <= domain_of(pass).count();
      if (!is_small && !is_reused) return std::nullopt;
      const std::optional<Launch> source = source_of(view, index);
      if (!source) return std::nullopt;
      has_changed = true;
      return builder.add_instructions(*source)[source->get<FusedKernel>().stores[0].source];
    });
    if (Launch longer = builder.finish(pass.label); has_changed && is_of_bounded_size(longer)) pass = std::move(longer);
  }

 private:
  // The part of a recent pass that computes the view, if it would give the same at the launch `reader`.
  std::optional<Launch> source_of(const View& view, int reader) const {
    constexpr size_t kMostInstructions = 32;
    const std::vector<int>& writers = users_[view.buffer].writers;
    if (view.dtype != DType::kF32 || writers.size() != 1 || writers[0] >= reader) return std::nullopt;
    const Launch& writer = program_.launches[writers[0]];
    if (!is_pass(writer) || find_plain_store(writer, view) == nullptr || count_of(view) != domain_of(writer).count() ||
        !is_near(program_, writers[0], reader)) {
      return std::nullopt;
    }
    Launch source = without_stores(writer, [&](const View& output) { return output != view; });
    const std::vector<Instruction>& instructions = source.get<FusedKernel>().instructions;
    // A position means something else in another domain.
    if (instructions.size() > kMostInstructions ||
        std::ranges::count(instructions, ScalarOp::kIndex, &Instruction::op) > 0) {
      return std::nullopt;
    }
    for (const View& input : source.inputs) {
      const std::vector<int>& changes = users_[input.buffer].writers;
      const auto change = std::ranges::lower_bound(changes, writers[0]);
      if (change != changes.end() && *change <= reader) return std::nullopt;
      // Reading a little of a large buffer would keep all of it.
      if (program_.buffers[input.buffer].kind != BufferKind::kState &&
          program_.buffers[input.buffer].bytes > std::max(kSmallBytes, program_.buffers[view.buffer].bytes)) {
        return std::nullopt;
      }
    }
    return source;
  }

  Program& program_;
  const std::vector<Users> users_;
};

}  // namespace

void keep_rederived(Program& program, const std::set<BufferId>& on_load) {
  const std::vector<Users> users = find_users(program);
  ValueNumbers numbers(program);
  std::map<std::pair<int, DType>, View> stored;
  std::map<BufferId, BufferId> replacements;
  for (Launch& launch : program.launches) {
    for (View& view : launch.inputs) {
      if (const auto found = replacements.find(view.buffer); found != replacements.end()) view.buffer = found->second;
    }
    if (is_free_pass(launch, on_load)) {
      const std::vector<int> values = numbers.of(launch);
      for (const auto& [source, output, reduction] : launch.get<FusedKernel>().stores) {
        const View& view = launch.outputs[output];
        if (reduction != Reduction::kNone || !is_whole_temporary(program, view)) continue;
        if (users[view.buffer].writers.size() != 1) continue;
        const std::pair key{values[source], view.dtype};
        if (const auto earlier = stored.find(key); earlier != stored.end()) {
          replacements[view.buffer] = earlier->second.buffer;
        } else if (launch.outputs.size() == 1) {
          stored[key] = view;  // Repeating this pass costs no more than the later one did.
        }
      }
    }
    numbers.note_writes(launch);
  }
  sweep(program);
}

void merge_passes(Program& program, const std::set<BufferId>& on_load) {
  reduce_at_stores(program, on_load);
  derive_with_next_reader(program, on_load);
}

void inline_small_passes(Program& program, const std::set<BufferId>& on_load) {
  Inliner inliner(program);
  for (int index = 0; index < std::ssize(program.launches); ++index) {
    if (is_free_pass(program.launches[index], on_load)) inliner.inline_into(index);
  }
  sweep(program);
}

}  // namespace traind::gpu
