#include "engine/memory/order.h"

#include <numeric>
#include <ranges>
#include <set>

namespace traind {
namespace {

using Order = std::vector<int>;  // Of launches, by their places in the program.

// What a launch waits for, and what it keeps alive.
struct Ties {
  std::vector<int> before;
  std::vector<int> after;
  std::vector<BufferId> temporaries;
};

std::vector<Ties> find_ties(const Program& program) {
  struct Accesses {
    std::optional<int> write;
    std::vector<int> reads;  // Since that write.
  };
  std::vector<Accesses> accesses(program.buffers.size());
  std::vector<Ties> ties(program.launches.size());
  for (int index = 0; index < std::ssize(ties); ++index) {
    const auto follow = [&](int earlier) {
      if (earlier == index) return;
      ties[index].before.push_back(earlier);
      ties[earlier].after.push_back(index);
    };
    const auto touch = [&](BufferId buffer) -> Accesses& {
      std::vector<BufferId>& temporaries = ties[index].temporaries;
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
  return ties;
}

// A buffer is alive from the first launch that touches it to the last, whichever way time runs. So one sweep serves to
// hoist launches and, run backwards, to sink them.
class Sweep {
 public:
  Sweep(const Program& program, const std::vector<Ties>& ties)
      : program_(program), ties_(ties), users_(program.buffers.size()), users_done_(program.buffers.size()) {
    for (int launch = 0; launch < std::ssize(ties); ++launch) {
      for (const BufferId buffer : ties[launch].temporaries) users_[buffer].push_back(launch);
    }
  }

  int64_t peak(const Order& order) && {
    for (const int launch : order) account(launch);
    return peak_;
  }

  // Keeps to `order`, but runs a launch that frees more than it takes as soon as it can.
  Order hoist(const Order& order, std::vector<int> Ties::* earlier, std::vector<int> Ties::* later) && {
    std::vector<size_t> waiting(order.size());
    std::vector<bool> done(order.size());
    std::set<int> eager;
    const auto consider = [&](int launch) {
      if (!done[launch] && waiting[launch] == 0 && growth(launch) < 0) eager.insert(launch);
    };
    for (const int launch : order) waiting[launch] = (ties_[launch].*earlier).size();

    Order result;
    for (auto next = order.begin(); result.size() < order.size();) {
      while (done[*next]) ++next;
      const int launch = eager.empty() ? *next : eager.extract(eager.begin()).value();
      result.push_back(launch);
      done[launch] = true;
      account(launch);
      for (const int follower : ties_[launch].*later) {
        --waiting[follower];
        consider(follower);
      }
      for (const BufferId buffer : ties_[launch].temporaries) {
        if (users_done_[buffer] == 1 || has_one_user_left(buffer)) std::ranges::for_each(users_[buffer], consider);
      }
    }
    return result;
  }

 private:
  bool has_one_user_left(BufferId buffer) const { return users_done_[buffer] + 1 == users_[buffer].size(); }

  int64_t growth(int launch) const {
    int64_t bytes = 0;
    for (const BufferId buffer : ties_[launch].temporaries) {
      if (users_done_[buffer] == 0) bytes += program_.buffers[buffer].bytes;
      if (has_one_user_left(buffer)) bytes -= program_.buffers[buffer].bytes;
    }
    return bytes;
  }

  void account(int launch) {
    int64_t during = live_;
    live_ += growth(launch);
    for (const BufferId buffer : ties_[launch].temporaries) {
      if (users_done_[buffer]++ == 0) during += program_.buffers[buffer].bytes;
    }
    peak_ = std::max(peak_, during);
  }

  const Program& program_;
  const std::vector<Ties>& ties_;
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
  const std::vector<Ties> ties = find_ties(program);
  const auto sweep = [&] { return Sweep(program, ties); };
  Order order(program.launches.size());
  std::iota(order.begin(), order.end(), 0);

  // Only a buffer's first and last launch can move. A collective is neither, so collectives stay in the graph's order,
  // which all ranks share.
  // The graph's own order has the best locality, so a small gain is not worth leaving it.
  const auto try_order = [&](Order other) {
    constexpr double kLeastGain = 0.01;
    if (sweep().peak(other) < sweep().peak(order) * (1 - kLeastGain)) order = std::move(other);
  };
  try_order(sweep().hoist(order, &Ties::before, &Ties::after));
  try_order(reversed(sweep().hoist(reversed(order), &Ties::after, &Ties::before)));

  std::vector<Launch> launches;
  launches.reserve(order.size());
  for (const int index : order) launches.push_back(std::move(program.launches[index]));
  program.launches = std::move(launches);
}

}  // namespace traind
