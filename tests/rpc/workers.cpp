#include "workers.hpp"

#include <csignal>
#include <thread>

#include <gtest/gtest-spi.h>
#include <malloc.h>
#include <unistd.h>

namespace troupe::test {
namespace {

const Event gate;

int process_id() { return ::getpid(); }

const AtStart register_helpers([] {
  rpc::register_function<process_id>("process_id");
  rpc::register_function<open_gate>("open_gate");
  rpc::register_function<await_gate>("await_gate");
  rpc::register_function<gate_is_open>("gate_is_open");
  rpc::register_function<peak_tensor_memory>("peak_tensor_memory");
  rpc::register_function<heap_memory>("heap_memory");
  rpc::register_function<rpc::census>("census");
});

void drop_failures() {
  rpc::call_async(1, "in a call");
  rpc::remote(1, "in a reference");
  rpc::call_async<gate_is_open>(1).then([](bool) { throw Error("in a continuation"); });
  EXPECT_THROW(rpc::call_async(1, "waited for").wait(), Error);
  EXPECT_THROW(rpc::remote(1, "fetched").fetch(), Error);
  rpc::call_async(1, "handled").then([](const rpc::Future<rpc::Value>& done) { done.error(); });
}

/// What the test program does as a further worker.
int serve(const std::string& mode, int argc, char** argv) {
  rpc::Options options;
  if (mode == "frugal") options.node.max_message_bytes = 1 << 20;
  if (mode == "narrow") options.concurrency = 1;
  if (mode == "different") rpc::register_function("extra", [] {});
  if (mode == "stillborn") return 3;
  if (mode == "forgetful") {
    rpc::init({.world_size = 1});
    return 0;
  }
  if (mode == "seeded") manual_seed(1);
  const auto work = [&] {
    if (mode == "drawing" || mode == "seeded") fmt::print("{}\n", randn({3}));
    if (mode == "careless" && rpc::self().rank == 0) drop_failures();
    if (mode == "removed" && rpc::self().rank == 1) {
      rpc::remove_worker(1).wait();
      std::this_thread::sleep_for(1s);
      fmt::print("it has finished\n");
    }
    if (mode != "stuck") return;
    rpc::call_async<await_gate>(rpc::self());
    rpc::call<gate_is_open>(rpc::self());
    throw Error("it gives up");
  };
  return rpc::run(argc, argv, work, options);
}

}  // namespace

Workers::Workers(const std::string& mode, rpc::Options options) {
  options.workers = 4;
  options.arguments = {"worker", mode};
  rpc::init(options);
}

Workers::~Workers() {
  const std::vector<std::string> losses = rpc::join();
  if (struck_.empty()) {
    EXPECT_THAT(losses, testing::IsEmpty());
  }
  for (const int rank : struck_) {
    EXPECT_THAT(losses,
                testing::Contains(testing::StartsWith(fmt::format("worker{} is lost", rank))));
  }
}

void Workers::run_everywhere(const std::string& body) {
  std::vector<rpc::Future<rpc::Value>> runs;
  for (const rpc::Worker& worker : rpc::workers()) runs.push_back(rpc::call_async(worker, body));
  for (int rank = 0; const rpc::Value& failures : rpc::wait_all(runs)) {
    for (const auto& failure : failures.as<std::vector<std::string>>()) {
      ADD_FAILURE() << "on rank " << rank << ": " << failure;
    }
    ++rank;
  }
}

void Workers::strike(int rank, int signal) {
  ::kill(rpc::call<process_id>(rank), signal);
  struck_.push_back(rank);
}

bool Workers::all_is_released() const {
  return eventually([this] {
    return std::ranges::all_of(rpc::workers(), [this](const rpc::Worker& worker) {
      if (std::ranges::count(struck_, worker.rank) > 0) return true;
      const rpc::Census census = worker.rank == 0 ? rpc::census() : rpc::call<rpc::census>(worker);
      return census.calls == 0 && census.contexts == 0 && census.objects == 0;
    });
  });
}

int neighbour(int steps) {
  return (rpc::self().rank + steps) % static_cast<int>(rpc::workers().size());
}

std::vector<pid_t> worker_processes() {
  std::vector<pid_t> processes;
  for (const rpc::Worker& worker : rpc::workers())
    processes.push_back(rpc::call<process_id>(worker));
  return processes;
}

void open_gate() { gate.complete(); }
void await_gate() { gate.wait(); }
bool gate_is_open() { return gate.is_complete(); }

int64_t peak_tensor_memory() { return memory_stats().peak; }

int64_t heap_memory() { return static_cast<int64_t>(::mallinfo2().uordblks); }

std::filesystem::path example(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

void register_body(const std::string& name, void (*body)()) {
  rpc::register_function(name, [body] {
    testing::TestPartResultArray results;
    {
      using Reporter = testing::ScopedFakeTestPartResultReporter;
      const Reporter reporter(Reporter::INTERCEPT_ONLY_CURRENT_THREAD, &results);
      body();
    }
    std::vector<std::string> failures;
    failures.reserve(results.size());
    for (int i = 0; i < results.size(); ++i) {
      failures.push_back((testing::Message() << results.GetTestPartResult(i)).GetString());
    }
    return failures;
  });
}

}  // namespace troupe::test

int main(int argc, char** argv) {
  if (argc > 2 && std::string_view(argv[1]) == "worker") {
    return troupe::test::serve(argv[2], argc - 2, argv + 2);
  }
  return troupe::test::run_tests(argc, argv);
}
