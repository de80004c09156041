#include "engine/data/buckets/outage.h"

#include <mutex>

namespace traind {
namespace {

struct State {
  std::mutex mutex;
  std::optional<StoreOutage> outage;
  Haste haste = Haste::kNone;
  int active = 0;
  bool has_been_active = false;
  int troubled = 0;
  std::string trouble;
};

State& process_state() {
  static State state;
  return state;
}

template <typename Use>
auto with_state(Use use) {
  State& state = process_state();
  const std::scoped_lock lock(state.mutex);
  return use(state);
}

}  // namespace

void give_up_on_store(StoreOutage outage) {
  const StoreOutage first = with_state([&](State& state) {
    if (!state.outage) state.outage = std::move(outage);
    return *state.outage;
  });
  throw Error(first.code, first.message);
}

std::optional<StoreOutage> store_outage() {
  return with_state([](State& state) { return state.outage; });
}

void throw_if_store_away() {
  if (const std::optional<StoreOutage> outage = store_outage()) throw Error(outage->code, outage->message);
}

void hurry_store_requests(Haste haste) {
  with_state([&](State& state) { state.haste = haste; });
}

Haste store_haste() {
  return with_state([](State& state) { return state.outage ? Haste::kNoRequests : state.haste; });
}

bool take_store_activity() {
  return with_state([](State& state) { return std::exchange(state.has_been_active, false) || state.active > 0; });
}

std::string store_trouble() {
  return with_state([](State& state) { return state.trouble; });
}

StoreActivity::StoreActivity() {
  with_state([](State& state) { ++state.active; });
}

StoreActivity::~StoreActivity() {
  with_state([&](State& state) {
    --state.active;
    state.has_been_active = true;
    if (is_troubled_ && --state.troubled == 0) state.trouble.clear();
  });
}

void StoreActivity::note_trouble(std::string trouble) {
  if (std::exchange(is_troubled_, true)) return;
  with_state([&](State& state) {
    if (state.troubled++ == 0) state.trouble = std::move(trouble);
  });
}

}  // namespace traind
