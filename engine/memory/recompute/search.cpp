#include "engine/memory/recompute/search.h"

#include <queue>
#include <tuple>

namespace traind::recompute {
namespace {

// A greedy search for the drop that removes the most excess over the cap for its cost. A drop's worth seldom rises as
// others are made, so only the best-ranked one is played again before it is taken.
class Search {
 public:
  Search(Timeline& timeline, Fates fates, int64_t cap) : timeline_(timeline), fates_(std::move(fates)), cap_(cap) {
    adopt(play());
  }

  Choice run() && {
    for (bool improved = true; improved && excess_ > 0;) improved = drop_round();
    take_back_needless_drops();
    return {std::move(fates_), current_.peak_bytes, current_.extra_cost};
  }

 private:
  struct Move {
    double worth;
    int pause;
    Fate fate;

    bool operator<(const Move& other) const { return std::tie(worth, other.pause) < std::tie(other.worth, pause); }
  };

  const Outcome& play() { return timeline_.play(fates_, kMostExtraCost); }

  const Outcome& play_with(int pause, Fate fate) {
    std::swap(fates_[pause], fate);
    const Outcome& outcome = play();
    fates_[pause] = fate;
    return outcome;
  }

  void adopt(const Outcome& outcome) {
    current_ = outcome;
    excess_ = excess_of(outcome);
  }

  // Squares favour what lowers the peak over what only narrows it.
  double excess_of(const Outcome& outcome) const {
    double total = 0;
    for (const int64_t bytes : outcome.live_bytes) {
      const auto over = static_cast<double>(std::max<int64_t>(bytes - cap_, 0));
      total += over * over;
    }
    return total;
  }

  double worth_of(const Outcome& outcome) const {
    constexpr double kLeastCost = 1e-6;
    if (outcome.extra_cost > kMostExtraCost) return 0;
    return (excess_ - excess_of(outcome)) / std::max(outcome.extra_cost - current_.extra_cost, kLeastCost);
  }

  bool spans_excess(int pause) const {
    const auto [begin, end] = timeline_.pauses()[pause];
    return std::any_of(&current_.live_bytes[begin], &current_.live_bytes[end],
                       [&](int64_t bytes) { return bytes > cap_; });
  }

  bool drop_round() {
    std::priority_queue<Move> moves;
    const auto propose = [&](int pause) {
      if (!spans_excess(pause)) return;
      for (const Fate fate : {Fate::kDropped, Fate::kShunned}) {
        if (fate <= fates_[pause]) continue;
        if (const double worth = worth_of(play_with(pause, fate)); worth > 0) return moves.push({worth, pause, fate});
      }
    };
    for (int pause = 0; pause < std::ssize(fates_); ++pause) propose(pause);

    // All worths fall as the excess does, so a move that is nearly as good as the next one's stale worth will do.
    constexpr double kNearly = 0.8;
    const bool improves = !moves.empty();
    while (!moves.empty() && excess_ > 0) {
      Move move = moves.top();
      moves.pop();
      const Outcome& outcome = play_with(move.pause, move.fate);
      move.worth = worth_of(outcome);
      if (move.worth <= 0) continue;
      if (!moves.empty() && move.worth < moves.top().worth * kNearly) {
        moves.push(move);
        continue;
      }
      fates_[move.pause] = move.fate;
      adopt(outcome);
      propose(move.pause);
    }
    return improves;
  }

  // The dearest first.
  void take_back_needless_drops() {
    const int64_t allowed = std::max(cap_, current_.peak_bytes);
    const auto saving = [&](const Outcome& outcome) {
      const double saved = current_.extra_cost - outcome.extra_cost;
      return saved > 0 && outcome.peak_bytes <= allowed ? saved : 0;
    };
    std::priority_queue<Move> moves;
    for (int pause = 0; pause < std::ssize(fates_); ++pause) {
      if (fates_[pause] == Fate::kKept) continue;
      const Fate fate = fates_[pause] == Fate::kShunned ? Fate::kDropped : Fate::kKept;
      if (const double saved = saving(play_with(pause, fate)); saved > 0) moves.push({saved, pause, fate});
    }
    for (; !moves.empty(); moves.pop()) {
      const Outcome& outcome = play_with(moves.top().pause, moves.top().fate);
      if (saving(outcome) == 0) continue;
      fates_[moves.top().pause] = moves.top().fate;
      adopt(outcome);
    }
  }

  Timeline& timeline_;
  Fates fates_;
  int64_t cap_;
  Outcome current_;
  double excess_ = 0;
};

}  // namespace

Choice keep_everything(Timeline& timeline) {
  const Fates fates(timeline.pauses().size(), Fate::kKept);
  return {fates, timeline.play(fates, 0).peak_bytes};
}

Choice shrink(Timeline& timeline, Choice start, int64_t cap) {
  return Search(timeline, std::move(start.fates), cap).run();
}

std::vector<Choice> descend(Timeline& timeline) {
  std::vector<Choice> choices{keep_everything(timeline)};
  for (const double share : {0.6, 0.9}) {
    for (bool reached = true; reached;) {
      const auto cap = static_cast<int64_t>(static_cast<double>(choices.back().peak_bytes) * share);
      Choice next = shrink(timeline, choices.back(), cap);
      if (next.peak_bytes >= choices.back().peak_bytes) break;
      reached = next.peak_bytes <= cap;
      choices.push_back(std::move(next));
    }
  }
  return choices;
}

}  // namespace traind::recompute
