// Actors between local processes. ray_peer.py and torch_rpc_peer.py do the same round trips and
// bursts.

#include "actor_bench.hpp"

#include <csignal>
#include <fstream>
#include <thread>

#include <unistd.h>

#include "sampling.hpp"
#include "troupe/actors/caf.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::bench {
namespace {

struct Increment {
  int64_t by = 1;
  TROUPE_MESSAGE("bench.increment", by)
};

struct Fail {
  bool with_worker = false;
  TROUPE_MESSAGE("bench.fail", with_worker)
};

struct Block {
  Tensor bytes;
  TROUPE_MESSAGE("bench.block", bytes)
};

struct Flood {
  rpc::ActorHandle sink;
  int mebibytes = 0;
  TROUPE_MESSAGE("bench.flood", sink, mebibytes)
};

class Counter : public rpc::Actor {
 public:
  using Actor::Actor;

  caf::behavior make_behavior() override {
    return handlers([this](const Increment& increment) { return count_ += increment.by; },
                    [](const Fail& fail) {
                      if (fail.with_worker) std::raise(SIGKILL);
                      throw Error("as the benchmark asks");
                    },
                    [](const Flood& flood) {
                      for (int i = 0; i < flood.mebibytes; ++i)
                        flood.sink.send(Block{ones({1 << 20}, DType::u8)});
                    });
  }

 private:
  int64_t count_ = 0;
};

class SlowSink : public rpc::Actor {
 public:
  using Actor::Actor;

  caf::behavior make_behavior() override {
    return handlers(
        [this](const Block&) {
          std::this_thread::sleep_for(std::chrono::milliseconds(4));
          ++blocks_;
        },
        [this](const Increment&) { return blocks_; });
  }

 private:
  int blocks_ = 0;
};

/// From a line such as "VmRSS:  1024 kB".
double mebibytes_listed(const std::string& key) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) return std::stod(line.substr(key.size())) / 1024;
  }
  throw Error("bench: /proc/self/status has no {}", key);
}

double memory_of(int rank, const std::string& key) {
  return rpc::call<mebibytes_listed>(rank, key);
}

/// By how much the two workers' peaks lie above what they held before. One handler on worker 2
/// sends `mebibytes` each time.
double flood_mebibytes(int mebibytes, int times) {
  const rpc::ActorHandle sink = rpc::spawn<SlowSink>(1, "").wait();
  const rpc::ActorHandle source = rpc::spawn<Counter>(2, "").wait();
  const double before = memory_of(1, "VmRSS:") + memory_of(2, "VmRSS:");
  for (int i = 0; i < times; ++i) source.send(Flood{sink, mebibytes});
  while (sink.ask<int>(Increment{}).wait() < mebibytes * times)
    rpc::timer(rpc::Duration(50)).wait();
  return rounded(memory_of(1, "VmHWM:") + memory_of(2, "VmHWM:") - before, 10);
}

double idle_mebibytes(int actors) {
  constexpr int at_once = 100;
  const double before = memory_of(1, "VmRSS:");
  for (int done = 0; done < actors; done += at_once) {
    std::vector<rpc::Future<rpc::ActorHandle>> spawns(at_once);
    for (auto& spawn : spawns) spawn = rpc::spawn<Counter>(1, "");
    for (const rpc::ActorHandle& actor : rpc::wait_all(spawns)) actor.send(Increment{});
  }
  return rounded(memory_of(1, "VmRSS:") - before, 10);
}

/// From the message that makes a supervised actor fail, to the first answer of its successor.
Json recovery(bool with_worker, int count) {
  std::vector<double> times;
  for (int i = 0; i < count; ++i) {
    const rpc::WorkerEvents events;
    const rpc::Child counter = rpc::child<Counter>("counter").on({1 + i % 2});
    const rpc::ActorHandle tree = rpc::supervise("tree", {counter}).wait();
    counter.handle().ask(Increment{}).wait();
    times.push_back(seconds_for([&] {
      counter.handle().send(Fail{with_worker});
      if (counter.handle().ask<int>(Increment{}, {.retries = 1}).wait() != 1)
        throw Error("bench: the actor has not been restarted");
    }));
    tree.stop();
    tree.ended().wait();
    while (with_worker && !events.next().wait().is_live()) {
    }
  }
  std::ranges::sort(times);
  return {{"median", rounded(median(times) * 1e3, 100)},
          {"most", rounded(times.back() * 1e3, 100)}};
}

}  // namespace

void register_actors() {
  register_messages<Increment, Fail, Block, Flood>();
  rpc::register_actor<Counter>("bench.Counter");
  rpc::register_actor<SlowSink>("bench.SlowSink", caf::detached);
  rpc::register_function<mebibytes_listed>("bench.mebibytes_listed");
}

Json measure_actors(int calls, int burst) {
  const rpc::ActorHandle counter = rpc::spawn<Counter>(1, "").wait();
  int64_t count = 0;
  const auto round_trip = [&] {
    if (counter.ask<int64_t>(Increment{}).wait() != ++count)
      throw Error("bench: a message is lost");
  };
  const auto asks = [&] {
    std::vector<rpc::Future<int64_t>> answers;
    answers.reserve(burst);
    for (int i = 0; i < burst; ++i) answers.push_back(counter.ask<int64_t>(Increment{}));
    count = rpc::wait_all(answers).back();
  };
  const auto sends = [&] {
    for (int i = 1; i < burst; ++i, ++count) counter.send(Increment{});
    round_trip();
  };

  Json figures{{"ask_us", latency(sample(round_trip, calls))},
               {"asks_per_s", std::lround(burst / median(sample(asks, 19)))},
               {"sends_per_s", std::lround(burst / median(sample(sends, 19)))}};
  figures["crash_ms"] = recovery(false, 20);
  // Each of these leaves two new workers, whose peaks start afresh.
  figures["worker_killed_ms"] = recovery(true, 4);
  figures["flood_from_handlers_mib"] = flood_mebibytes(1, 500);
  recovery(true, 2);
  figures["flood_from_one_handler_mib"] = flood_mebibytes(500, 1);
  recovery(true, 2);
  figures["idle_100k_mib"] = idle_mebibytes(100'000);
  return figures;
}

}  // namespace troupe::bench
