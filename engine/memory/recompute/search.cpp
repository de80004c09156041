#include "engine/memory/recompute/search.h"

#include <queue>
#include <tuple>

namespace traind::recompute {
namespace {

constexpr double kLeastCost = 1e-6;
// Past this, nested checkpoints would buy little memory with much time and many launches.
constexpr double kMostThoroughCost = 0.75;
// A search stops with what it has once it has simulated this many tasks. Its work grows with the square of a program's
// length, and the largest built-in models take an eighth of this.
constexpr int64_t kMostTasksPlayed = 10'000'000;

// A lazy greedy search for the drop that removes the most excess over the cap for its cost. A drop's worth seldom rises
// as others are made, so only the best-ranked one is simulated again before it is taken. A thorough search also tries
// the changes that get it out of a dead end.
class Search {
 public:
  Search(Timeline& timeline, Policies policies, int64_t cap, bool is_thorough)
      : timeline_(timeline), policies_(std::move(policies)), cap_(cap), is_thorough_(is_thorough) {
    adopt(play());
  }

  // `spared` is a pause that stays as it is.
  Choice run(int spared = -1) && {
    spared_ = spared;
    for (double before = 2 * excess_; excess_ > 0 && excess_ < 0.8 * before && !is_spent();) {
      before = excess_;
      drop_round();
      if (!is_thorough_) continue;
      nest_round();
      change_round();
    }
    take_back_needless_drops();
    return {std::move(policies_), current_.peak_bytes, current_.extra_cost};
  }

 private:
  struct Move {
    double worth;
    int pause;
    Policy policy;

    bool operator<(const Move& other) const { return std::tie(worth, other.pause) < std::tie(other.worth, pause); }
  };

  bool is_spent() const { return tasks_played_ > kMostTasksPlayed; }

  const Outcome& play() {
    tasks_played_ += std::ssize(current_.live_bytes);
    return timeline_.play(policies_, kMostExtraCost);
  }

  const Outcome& play_with(int pause, Policy policy) {
    std::swap(policies_[pause], policy);
    const Outcome& outcome = play();
    policies_[pause] = policy;
    return outcome;
  }

  void adopt(const Outcome& outcome) {
    current_ = outcome;
    excess_ = excess_of(outcome);
  }

  // Squares favour what lowers the peak over what only narrows it.
  double square_over_cap(int64_t bytes) const {
    const auto over = static_cast<double>(std::max<int64_t>(bytes - cap_, 0));
    return over * over;
  }

  double excess_of(const Outcome& outcome) const {
    double total = 0;
    for (const int64_t bytes : outcome.live_bytes) total += square_over_cap(bytes);
    return total;
  }

  double worth_of(const Outcome& outcome) const {
    if (outcome.extra_cost > (is_thorough_ ? kMostThoroughCost : kMostExtraCost)) return 0;
    return (excess_ - excess_of(outcome)) / std::max(outcome.extra_cost - current_.extra_cost, kLeastCost);
  }

  // Estimates a drop's worth as if it had no side effects. The estimate rules out most drops without a simulation.
  double promise_of(int index) const {
    const Pause& pause = timeline_.pauses()[index];
    double gain = 0;
    for (int task = pause.begin; task < pause.end; ++task) {
      gain += square_over_cap(current_.live_bytes[task]) - square_over_cap(current_.live_bytes[task] - pause.bytes);
    }
    return gain / std::max(pause.least_cost, kLeastCost);
  }

  // At a lower rate, repeating a whole step would not remove the excess.
  bool is_worthwhile(double worth) const { return worth > excess_ / 2; }

  void drop_round() {
    std::priority_queue<Move> moves;
    const auto propose = [&](int pause, Policy after) {
      if (after == Policy::kTransient || pause == spared_) return;
      const Move move{promise_of(pause), pause, after == Policy::kKept ? Policy::kDropped : Policy::kTransient};
      if (is_worthwhile(move.worth)) moves.push(move);
    };
    for (int pause = 0; pause < std::ssize(policies_); ++pause) propose(pause, policies_[pause]);

    // All worths fall as the excess does, so a move that is nearly as good as the next one's stale worth will do.
    constexpr double kNearly = 0.7;
    const auto must_wait = [&](const Move& move) { return !moves.empty() && move.worth < moves.top().worth * kNearly; };
    while (!moves.empty() && excess_ > 0 && !is_spent()) {
      Move move = moves.top();
      moves.pop();
      move.worth = std::min(move.worth, promise_of(move.pause));
      if (!is_worthwhile(move.worth)) continue;
      const Outcome* outcome = must_wait(move) ? nullptr : &play_with(move.pause, move.policy);
      if (outcome != nullptr) move.worth = worth_of(*outcome);
      if (!is_worthwhile(move.worth)) {
        propose(move.pause, move.policy);
      } else if (must_wait(move)) {
        moves.push(move);
      } else {
        policies_[move.pause] = move.policy;
        adopt(*outcome);
        propose(move.pause, move.policy);
      }
    }
  }

  // Dropping a checkpoint alone joins two segments, which then are both in memory. So this also frees the earlier
  // segment again once it has given the checkpoint.
  void nest_round() {
    std::priority_queue<Move> moves;
    for (int pause = 0; pause < std::ssize(policies_); ++pause) {
      if (policies_[pause] == Policy::kKept) moves.push({promise_of(pause), pause, Policy::kDropped});
    }
    for (; !moves.empty() && moves.top().worth > 0 && excess_ > 0 && !is_spent(); moves.pop()) {
      Policies before = policies_;
      for (const int ancestor : timeline_.dropped_ancestors(policies_, moves.top().pause)) {
        policies_[ancestor] = policies_[ancestor] == Policy::kDropped ? Policy::kNested : Policy::kTransient;
      }
      policies_[moves.top().pause] = Policy::kDropped;
      if (const Outcome& outcome = play(); is_worthwhile(worth_of(outcome))) {
        adopt(outcome);
      } else {
        policies_ = std::move(before);
      }
    }
  }

  // Recomputation can itself make the peak. Keeping a tensor may then lower it, or dropping one that waits meanwhile.
  void change_round() {
    for (int pause = 0; pause < std::ssize(policies_) && excess_ > 0 && !is_spent(); ++pause) {
      if (policies_[pause] == Policy::kKept && current_.live_bytes[timeline_.pauses()[pause].end] <= cap_) continue;
      for (const Policy policy : {Policy::kKept, Policy::kDropped, Policy::kNested, Policy::kTransient}) {
        if (policy == policies_[pause]) continue;
        if (const Outcome& outcome = play_with(pause, policy); is_worthwhile(worth_of(outcome))) {
          policies_[pause] = policy;
          adopt(outcome);
        }
      }
    }
  }

  // Tries to undo each drop, the most expensive first. With many moments at the peak an arena is hard to pack, which
  // a thorough search avoids.
  void take_back_needless_drops() {
    const int64_t allowed = std::max(cap_, current_.peak_bytes);
    std::priority_queue<Move> moves;
    for (int pause = 0; pause < std::ssize(policies_); ++pause) {
      if (policies_[pause] == Policy::kKept) continue;
      moves.push({timeline_.pauses()[pause].least_cost, pause,
                  policies_[pause] == Policy::kDropped ? Policy::kKept : Policy::kDropped});
    }
    for (; !moves.empty() && !is_spent(); moves.pop()) {
      const Outcome& outcome = play_with(moves.top().pause, moves.top().policy);
      if (outcome.extra_cost >= current_.extra_cost || outcome.peak_bytes > allowed) continue;
      if (is_thorough_ && excess_of(outcome) > excess_) continue;
      policies_[moves.top().pause] = moves.top().policy;
      adopt(outcome);
    }
  }

  Timeline& timeline_;
  Policies policies_;
  int64_t cap_;
  bool is_thorough_;
  int spared_ = -1;
  Outcome current_;
  double excess_ = 0;
  int64_t tasks_played_ = 0;
};

// Where a recomputation makes the peak, keeping its tensor may be better, though others must then be dropped.
void try_keeping_instead(Timeline& timeline, std::vector<Choice>& choices) {
  constexpr size_t kMostTried = 3;
  const Choice start = choices.back();
  const std::vector<Pause>& pauses = timeline.pauses();
  const std::vector<int64_t>& live_bytes = timeline.play(start.policies, kMostExtraCost).live_bytes;
  const auto peak = std::ranges::max_element(live_bytes) - live_bytes.begin();
  std::vector<int> restored;
  for (int pause = 0; pause < std::ssize(pauses); ++pause) {
    if (pauses[pause].end != peak || start.policies[pause] == Policy::kKept) continue;
    restored.push_back(pause);
    std::ranges::copy(timeline.dropped_ancestors(start.policies, pause), std::back_inserter(restored));
  }
  std::ranges::stable_sort(restored, std::greater{}, [&](int pause) { return pauses[pause].bytes; });
  for (const int pause : std::span(restored).first(std::min(restored.size(), kMostTried))) {
    Policies policies = start.policies;
    policies[pause] = Policy::kKept;
    Choice next = Search(timeline, std::move(policies), start.peak_bytes * 9 / 10, /*is_thorough=*/false).run(pause);
    if (next.peak_bytes < choices.back().peak_bytes) choices.push_back(std::move(next));
  }
}

}  // namespace

Choice keep_everything(Timeline& timeline) {
  const Policies policies(timeline.pauses().size(), Policy::kKept);
  return {policies, timeline.play(policies, 0).peak_bytes};
}

Choice shrink(Timeline& timeline, Choice start, int64_t cap) {
  return Search(timeline, std::move(start.policies), cap, /*is_thorough=*/false).run();
}

std::vector<Choice> descend(Timeline& timeline) {
  std::vector<Choice> choices{keep_everything(timeline)};
  for (const auto& [share, is_thorough] : {std::pair{0.6, false}, {0.9, false}, {0.9, true}, {0.98, false}}) {
    for (bool reached = true; reached;) {
      const int64_t peak_bytes = choices.back().peak_bytes;
      const auto cap =
          std::max<int64_t>(static_cast<double>(peak_bytes) * share, is_thorough ? 0 : timeline.floor_bytes());
      Choice next = Search(timeline, choices.back().policies, cap, is_thorough).run();
      if (next.peak_bytes > peak_bytes || (next.peak_bytes == peak_bytes && !is_thorough)) break;
      reached = next.peak_bytes <= cap && next.peak_bytes < peak_bytes;
      choices.push_back(std::move(next));
    }
  }
  try_keeping_instead(timeline, choices);
  return choices;
}

}  // namespace traind::recompute
