// RPC between two local processes. torch_rpc_peer.py does the same work with PyTorch.

#include "rpc_bench.hpp"

#include <chrono>
#include <thread>

#include "actor_bench.hpp"
#include "sampling.hpp"
#include "troupe/actors/rpc.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::bench {
namespace {

constexpr int server = 1;

struct Settings {
  int calls = 2000;
  int burst = 1000;
  int echoes = 50;
  bool json = false;
  bool of_actors = false;
  rpc::Options workers{.names = {"client", "server"}};
};

void noop() {}
Tensor echo(const Tensor& x) { return x; }
double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

void expect_equal(const Tensor& actual, const Tensor& expected) {
  if (!equal(actual, expected)) throw Error("bench: {} came instead of {}", actual, expected);
}

/// Counting both directions.
double echo_gb_per_s(int64_t mib, int count) {
  const Tensor x = rand({mib << 18});
  expect_equal(rpc::call<echo>(server, x), x);
  const double time = median(sample([&] { rpc::call<echo>(server, x); }, count));
  return rounded(2 * static_cast<double>(x.bytes()) / time / 1e9, 100);
}

double idle_percent() {
  constexpr std::chrono::seconds pause(2);
  const double before = rpc::call<cpu_seconds>(server);
  std::this_thread::sleep_for(pause);
  return rounded(100 * (rpc::call<cpu_seconds>(server) - before) / pause.count(), 100);
}

Json measure(const Settings& settings) {
  const Tensor a = rand({2, 2});
  const Tensor b = rand({2, 2});
  const Tensor x = a.clone().requires_grad_();
  const Tensor y = b.clone().requires_grad_();
  const auto round_trip = [&] { return rpc::call<add>(server, a, b); };
  const auto burst = [&] {
    std::vector<rpc::Future<void>> calls;
    calls.reserve(settings.burst);
    for (int i = 0; i < settings.burst; ++i) calls.push_back(rpc::call_async<noop>(server));
    rpc::wait_all(calls);
  };
  const auto forward_backward = [&] {
    const rpc::ContextScope context;
    context.backward({sum(rpc::call<add>(server, x, y))});
    return context.gradient(x);
  };

  expect_equal(round_trip(), a + b);
  expect_equal(forward_backward(), ones({2, 2}));
  return {
      {"config",
       {{"transport", settings.workers.node.shared_memory ? "auto" : "tcp"},
        {"workers", settings.workers.concurrency},
        {"calls", settings.calls},
        {"burst", settings.burst},
        {"echoes", settings.echoes}}},
      {"sync_add_us", latency(sample(round_trip, settings.calls))},
      {"async_noop_calls_per_s", std::lround(settings.burst / median(sample(burst, 9)))},
      {"echo_1mib_gb_per_s", echo_gb_per_s(1, settings.echoes)},
      {"echo_16mib_gb_per_s", echo_gb_per_s(16, settings.echoes)},
      {"autograd_add_us", latency(sample(forward_backward, settings.calls))},
      {"idle_percent_of_core", idle_percent()},
  };
}

void print(const Json& figures) {
  const auto time = [&](const char* label, const char* key) {
    fmt::print("{:<24}{:>10.1f} us (99% within {:.1f})\n", label,
               figures[key]["median"].get<double>(), figures[key]["p99"].get<double>());
  };
  const auto figure = [&](const char* label, const char* key, const char* unit) {
    fmt::print("{:<24}{:>10} {}\n", label, figures[key].dump(), unit);
  };
  time("Round trip", "sync_add_us");
  time("Forward and backward", "autograd_add_us");
  figure("Asynchronous calls", "async_noop_calls_per_s", "per second");
  figure("Echo of 1 MiB", "echo_1mib_gb_per_s", "GB/s");
  figure("Echo of 16 MiB", "echo_16mib_gb_per_s", "GB/s");
  figure("An idle worker", "idle_percent_of_core", "% of a core");
}

void print_actors(const Json& figures) {
  const auto line = [](const char* label, const Json& value, const std::string& unit) {
    fmt::print("{:<36}{:>10} {}\n", label, value.dump(), unit);
  };
  const auto recovery = [&](const char* label, const Json& times) {
    line(label, times["median"], fmt::format("ms (at most {})", times["most"].dump()));
  };
  line("Round trip", figures["ask_us"]["median"],
       fmt::format("us (99% within {})", figures["ask_us"]["p99"].dump()));
  line("Asynchronous asks", figures["asks_per_s"], "per second");
  line("Sends", figures["sends_per_s"], "per second");
  recovery("Answer after a crash", figures["crash_ms"]);
  recovery("Answer after its worker's death", figures["worker_killed_ms"]);
  line("500 MiB from 500 handlers", figures["flood_from_handlers_mib"], "MiB more memory");
  line("500 MiB from one handler", figures["flood_from_one_handler_mib"], "MiB more memory");
  line("100,000 idle actors", figures["idle_100k_mib"], "MiB");
}

void run(Settings settings) {
  if (settings.of_actors) {
    settings.workers.workers = 3;
    settings.workers.restarts = 100;
  }
  rpc::init(settings.workers);
  if (rpc::self().rank == 0) {
    const Json figures =
        settings.of_actors ? measure_actors(settings.calls, settings.burst) : measure(settings);
    if (settings.json) {
      fmt::print("{}\n", figures.dump());
    } else {
      settings.of_actors ? print_actors(figures) : print(figures);
    }
  }
  for (const std::string& loss : rpc::join()) throw NodeError(loss);
}

}  // namespace

void add_command(Program& program) {
  rpc::register_function<noop>("bench.noop");
  rpc::register_function<echo>("bench.echo");
  rpc::register_function<cpu_seconds>("bench.cpu_seconds");
  register_actors();

  const auto settings = std::make_shared<Settings>();
  constexpr Range counts{1, 1e7};
  Command bench = program.command("bench", "Measure RPC or actors between local processes");
  bench.option("WHAT", "rpc|actors", "What to measure", [settings](const std::string& what) {
    if (what != "rpc" && what != "actors")
      throw InputError("'{}' is not a benchmark; there is: rpc, actors", what);
    settings->of_actors = what == "actors";
  });
  bench.option("--calls", settings->calls, counts, "Samples per latency figure");
  bench.option("--burst", settings->burst, counts, "Asynchronous calls per burst");
  bench.option("--echoes", settings->echoes, counts, "Samples per bandwidth figure");
  bench.flag("--json", settings->json, "Print the figures as one line of JSON");
  bench.node_options(settings->workers.node);
  bench.example("rpc --json");
  bench.action([settings] { run(*settings); });
}

}  // namespace troupe::bench
