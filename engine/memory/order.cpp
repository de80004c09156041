#include "engine/memory/order.h"

#include <numeric>
#include <ranges>
#include <set>

namespace traind {
namespace {

using Order = std::vector<int>;  // Launches, as indices into the program.

// What a launch waits for, and what it keeps alive.
struct Dependencies {
  std::vector<int> before;
  std::vector<int> after;
  std::vector<BufferId> temporaries;
};

std::vector<Dependencies> find_dependencies(const Program& program) {
  struct Accesses {
    std::optional<int> write;
    std::vector<int> reads;  // Since that write.
  };
  std::vector<Accesses> accesses(program.buffers.size());
  std::vector<Dependencies> dependencies(program.launches.size());
  for (int index = 0; index < std::ssize(dependencies); ++index) {
    const auto follow = [&](int earlier) {
      if (earlier == index) return;
      dependencies[index].before.push_back(earlier);
      dependencies[earlier].after.push_back(index);
    };
    const auto touch = [&](BufferId buffer) -> Accesses& {
      std::vector<BufferId>& temporaries = dependencies[index].temporaries;
      if (program.buffers[buffer].kind == BufferKind::kTemporary && std::ranges::count(temporaries, buffer) == 0) {
        temporaries.push_back(buffer);
      }
      if (accesses[buffer].write) follow(*accesses[buffer].write);
      return accesses[buffer];
    };
    const Launch& launch = program.launches[index];
    for (const View& view : launch.inputs) touch(view.buffer).reads.push_back(index);
    for (const View& view : launch.outputs) {
      Accesses& earlier = touch(view.buffer);
      std::ranges::for_each(earlier.reads, follow);
      earlier = {index};
    }
    if (launch.workspace) touch(*launch.workspace);
  }
  return dependencies;
}

// A buffer is alive from the first launch that touches it to the last, whichever way time runs. So one sweep serves to
// hoist launches and, run backwards, to sink them.
class Sweep {
 public:
  Sweep(const Program& program, const std::vector<Dependencies>& dependencies)
      : program_(program),
        dependencies_(dependencies),
        users_(program.buffers.size()),
        users_done_(program.buffers.size()) {
    for (int launch = 0; launch < std::ssize(dependencies); ++launch) {
      for (const BufferId buffer : dependencies[launch].temporaries) users_[buffer].push_back(launch);
    }
  }

  int64_t peak(const Order& order) && {
    for (const int launch : order) account(launch);
    return peak_;
  }

  // Follows `order`, but runs a launch that frees more memory than it takes as soon as its dependencies allow.
  Order hoist(const Order& order, std::vector<int> Dependencies::* earlier, std::vector<int> Dependencies::* later) && {
    std::vector<size_t> waiting(order.size());
    std::vector<bool> done(order.size());
    std::set<int> eager;
    const auto consider = [&](int launch) {
      if (!done[launch] && waiting[launch] == 0 && growth(launch) < 0) eager.insert(launch);
    };
    for (const int launch : order) waiting[launch] = (dependencies_[launch].*earlier).size();

    Order result;
    for (auto next = order.begin(); result.size() < order.size();) {
      while (done[*next]) ++next;
      const int launch = eager.empty() ? *next : eager.extract(eager.begin()).value();
      result.push_back(launch);
      done[launch] = true;
      account(launch);
      for (const int follower : dependencies_[launch].*later) {
        --waiting[follower];
        consider(follower);
      }
      for (const BufferId buffer : dependencies_[launch].temporaries) {
        if (users_done_[buffer] == 1 || has_one_user_left(buffer)) std::ranges::for_each(users_[buffer], consider);
      }
    }
    return result;
  }

 private:
  bool has_one_user_left(BufferId buffer) const { return users_done_[buffer] + 1 == users_[buffer].size(); }

  int64_t growth(int launch) const {
    int64_t bytes = 0;
    for (const BufferId buffer : dependencies_[launch].temporaries) {
      if (users_done_[buffer] == 0) bytes += program_.buffers[buffer].bytes;
      if (has_one_user_left(buffer)) bytes -= program_.buffers[buffer].bytes;
    }
    return bytes;
  }

  void account(int launch) {
    int64_t during = live_;
    live_ += growth(launch);
    for (const BufferId buffer : dependencies_[launch].temporaries) {
      if (users_done_[buffer]++ == 0) during += program_.buffers[buffer].bytes;
    }
    peak_ = std::max(peak_, during);
  }

  const Program& program_;
  const std::vector<Dependencies>& dependencies_;
  std::vector<std::vector<int>> users_;  // By buffer.
  std::vector<size_t> users_done_;
  int64_t live_ = 0;
  int64_t peak_ = 0;
};

Order reversed(Order order) {
  std::ranges::reverse(order);
  return order;
}

}  // namespace

void order_for_low_peak(Program& program) {
  const std::vector<Dependencies> dependencies = find_dependencies(program);
  const auto sweep = [&] { return Sweep(program, dependencies); };
  Order order(program.launches.size());
  std::iota(order.begin(), order.end(), 0);

  // Only a buffer's first and last launch can move. A collective is neither, so collectives stay in the graph's order,
  // which all ranks share.
  // The graph's own order has the best locality, so a small gain is not worth leaving it.
  const auto try_order = [&](Order other) {
    constexpr double kLeastGain = 0.01;
    if (sweep().peak(other) < sweep().peak(order) * (1 - kLeastGain)) order = std::move(other);
  };
  try_order(sweep().hoist(order, &Dependencies::before, &Dependencies::after));
  try_order(reversed(sweep().hoist(reversed(order), &Dependencies::after, &Dependencies::before)));

  std::vector<Launch> launches;
  launches.reserve(order.size());
  for (const int index : order) launches.push_back(std::move(program.launches[index]));
  program.launches = std::move(launches);
}

}  // namespace traind
