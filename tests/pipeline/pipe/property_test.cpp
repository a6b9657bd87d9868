// Random models, cuts, schedules and message orders. TROUPE_TEST_SEED repeats or varies the draw.

#include <random>
#include <thread>

#include "models.hpp"
#include "protocol/messages.hpp"

namespace troupe::test {
namespace {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(engine_); }
  bool one_in(int n) { return between(1, n) == 1; }

 private:
  std::mt19937_64 engine_;
};

/// Holds messages back and delivers them in random order. Only the driver's commands to the
/// stages keep theirs, which is all that the protocol relies on.
class Shuffler {
 public:
  Shuffler(Exchange& exchange, uint64_t seed) : exchange_(&exchange), dice_(seed) {
    exchange.intercept([this](std::string_view type, std::function<void()> deliver) {
      if (is_one_of<pipeline::Activations, pipeline::Gradients, pipeline::TiedGradient,
                    pipeline::Measured, pipeline::Done>(type)) {
        const std::scoped_lock lock(mutex_);
        held_.push_back(std::move(deliver));
      } else {
        deliver();
      }
    });
  }
  Shuffler(const Shuffler&) = delete;
  Shuffler& operator=(const Shuffler&) = delete;
  ~Shuffler() { exchange_->intercept(nullptr); }

  int overtakings() const { return overtakings_; }

 private:
  template <class... Messages>
  static bool is_one_of(std::string_view type) {
    return ((type == Messages::message_name) || ...);
  }

  void deliver_one() {
    const std::scoped_lock lock(mutex_);
    if (held_.empty()) return;
    const auto chosen = held_.begin() + dice_.between(0, static_cast<int>(held_.size()) - 1);
    overtakings_ += chosen == held_.begin() ? 0 : 1;
    (*chosen)();
    held_.erase(chosen);
  }

  Exchange* exchange_;
  Dice dice_;
  std::mutex mutex_;
  std::vector<std::function<void()>> held_;
  std::atomic<int> overtakings_ = 0;
  std::jthread thread_{[this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(50)))
      deliver_one();
  }};
};

Net random_net(Dice& dice, int layers) {
  std::vector<int64_t> widths(layers + 1);
  for (int64_t& width : widths) width = dice.between(2, 3);
  Net net = Net::mlp(widths);
  std::vector<bool> leads(layers);
  for (int i = 0; i < layers; ++i) {
    Net::Unit& unit = net.units[i];
    unit.dropout = dice.one_in(3) ? 0.25 : 0;
    unit.frozen = dice.one_in(4);
    while (i > 0 && dice.one_in(3)) {
      net.units[dice.between(0, i - 1)].stashes.push_back(
          unit.pops.emplace_back(fmt::format("skip {} {}", i, unit.pops.size())));
    }
    const int other = dice.between(0, layers - 1);
    const Net::Unit& leader = net.units[other];
    if (other != i && !leads[i] && leader.follows < 0 && leader.in == unit.in &&
        leader.out == unit.out) {
      unit.follows = other;
      leads[other] = true;
    }
  }
  return net;
}

class RandomPipelines : public testing::TestWithParam<int> {};

TEST_P(RandomPipelines, EqualThePlainModelAndEnd) {
  const char* chosen = std::getenv("TROUPE_TEST_SEED");
  int overtakings = 0;
  for (uint64_t trial = 0; trial < 15; ++trial) {
    const uint64_t seed = random_key(
        {chosen == nullptr ? 0 : std::stoull(chosen), static_cast<uint64_t>(GetParam()), trial});
    SCOPED_TRACE(
        fmt::format("TROUPE_TEST_SEED={}, trial {}", chosen == nullptr ? "0" : chosen, trial));
    Dice dice(seed);
    manual_seed(seed);

    const int stages = dice.between(1, 5);
    PipeOptions options = plain_options(dice.between(1, 7));
    options.seed = seed;
    options.clip = dice.one_in(2) ? 0.1 : 0;
    PipeOptions split = options;
    const int last = static_cast<int>(schedules::all().size()) - 1;
    split.schedule = dice.one_in(6) ? schedules::interleaved(3)
                                    : schedules::all()[dice.between(0, last)].scheduler;
    split.recompute = static_cast<Recompute>(dice.between(0, 2));
    split.balance.resize(split.schedule(stages, 1).placement.size());
    int layers = 0;
    for (int& size : split.balance) layers += size = dice.between(1, 3);

    const Net net = random_net(dice, layers);
    std::vector<Example> batches(2);
    for (Example& batch : batches) {
      const int rows = dice.between(1, 9);
      const int time = dice.between(1, 4);
      batch = {randn({rows, time, net.units.front().in}),
               randn({rows, time, net.units.back().out})};
    }

    Cluster alone = threads_for(1);
    Pipe unsplit(alone, {"net", net}, options);
    Cluster cluster = threads_for(stages);
    const Shuffler shuffler(cluster.node().exchange(), seed);
    expect_pipelined_equals_plain(cluster, {"net", net}, split, batches);
    Pipe pipe(cluster, {"net", net}, split);
    for (const auto& [input, target] : batches) {
      EXPECT_EQ(pipe.train_step(input, target).grad_norm,
                unsplit.train_step(input, target).grad_norm);
    }
    EXPECT_TRUE(same_weights(pipe.weights(), unsplit.weights()));
    overtakings += shuffler.overtakings();
  }
  EXPECT_GT(overtakings, 0);
}

INSTANTIATE_TEST_SUITE_P(, RandomPipelines, testing::Range(0, 4));

}  // namespace
}  // namespace troupe::test
