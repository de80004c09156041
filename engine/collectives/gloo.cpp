#include "engine/collectives/gloo.h"

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>

namespace traind {
namespace {

constexpr std::chrono::hours kForever{24 * 20};  // Nearly all that poll() can be given.
// Up to here a sum costs its hops, of which a ring has two for each rank and a tree two for each level.
constexpr size_t kMostValuesForTree = 1024;

class Notes final : public gloo::rendezvous::Store {
 public:
  explicit Notes(const Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    rendezvous_.post(key, {data.begin(), data.end()});
  }
  std::vector<char> get(const std::string& key) override {
    const std::string value = rendezvous_.await(key);
    return {value.begin(), value.end()};
  }
  using Store::wait;
  void wait(const std::vector<std::string>& keys) override { std::ranges::for_each(keys, rendezvous_.await); }

 private:
  const Rendezvous& rendezvous_;
};

// Gloo's own is not vectorised at every level of optimisation.
void add(void* sums, const void* left, const void* right, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    static_cast<float*>(sums)[i] = static_cast<const float*>(left)[i] + static_cast<const float*>(right)[i];
  }
}

template <typename Call>
void with_peers(Call call) {
  try {
    call();
  } catch (const gloo::IoException& error) {
    throw LostRank(fmt::format("the connection between two ranks failed: {}", error.what()));
  }
}

class GlooRanks final : public Ranks {
 public:
  explicit GlooRanks(const Rendezvous& rendezvous)
      : context_(std::make_shared<gloo::rendezvous::Context>(rendezvous.rank, rendezvous.count)) {
    gloo::transport::tcp::attr where;
    where.hostname = rendezvous.address;
    std::shared_ptr<gloo::transport::Device> device = gloo::transport::tcp::CreateDevice(where);
    Notes notes(rendezvous);
    context_->setTimeout(kForever);
    with_peers([&] { context_->connectFullMesh(notes, device); });
  }

  int rank() const override { return context_->rank; }
  int count() const override { return context_->size; }

  void sum(std::span<float> values) override {
    using Algorithm = gloo::AllreduceOptions::Algorithm;
    gloo::AllreduceOptions options(context_);
    options.setOutput(values.data(), values.size());
    options.setReduceFunction(add);
    options.setAlgorithm(values.size() <= kMostValuesForTree ? Algorithm::BCUBE : Algorithm::RING);
    with_peers([&] { gloo::allreduce(options); });
  }

  std::vector<std::string> gather(const std::string& own) override {
    const std::vector<size_t> sizes = gather_equal(std::vector{own.size()});
    std::vector<char> padded(std::ranges::max(sizes) + 1);  // Gloo takes no empty buffer.
    std::ranges::copy(own, padded.begin());
    const std::vector<char> all = gather_equal(padded);
    std::vector<std::string> result(sizes.size());
    for (size_t rank = 0; rank < sizes.size(); ++rank) result[rank].assign(&all[rank * padded.size()], sizes[rank]);
    return result;
  }

 private:
  template <typename Element>
  std::vector<Element> gather_equal(std::vector<Element> own) {
    std::vector<Element> all(own.size() * count());
    gloo::AllgatherOptions options(context_);
    options.setInput(own.data(), own.size());
    options.setOutput(all.data(), all.size());
    with_peers([&] { gloo::allgather(options); });
    return all;
  }

  std::shared_ptr<gloo::rendezvous::Context> context_;
};

}  // namespace

std::unique_ptr<Ranks> connect_over_gloo(const Rendezvous& rendezvous) {
  return std::make_unique<GlooRanks>(rendezvous);
}

}  // namespace traind
