#include "training_job.hpp"

#include <algorithm>
#include <csignal>
#include <sstream>

#include <fmt/ranges.h>

#include "harness/chaos.hpp"
#include "programs.hpp"

namespace troupe::test {

std::string TrainingJob::node_flags() const {
  return fmt::format("--credentials keys --patience {}", settings_.patience.count());
}

std::string TrainingJob::recipe() const {
  return fmt::format(
      "{0} --dropout 0.1 --lr 1e-3 --min-lr 1e-3 --warmup 100 --replicas {1} --steps {2} "
      "--model {3} --data {3}/tokens.bin",
      tiny_steps, settings_.replicas, settings_.steps,
      (source_dir() / "tests/reference/gpt2").string());
}

void TrainingJob::begin_job(const Settings& settings) {
  settings_ = settings;
  run("desk", "troupe keygen keys");
  for (const std::string& host : settings.nodes) {
    std::filesystem::copy(work("desk") / "keys", work(host) / "keys");
    start_node(host);
  }
  leash_.emplace(work("desk") / "metrics");
  start_driver();
  advance(10);
}

void TrainingJob::expect_undisturbed_end() {
  if (settings_.steps == endless) {
    send_signal(driver(), SIGTERM);
    ASSERT_EQ(await_driver_end(), 128 + SIGTERM) << driver().err();
    settings_.steps = leash_->furthest_step() + 20;
    start_driver();
  }
  ASSERT_EQ(await_driver_end(), 0) << driver().err();
  EXPECT_TRUE(has_weights_of(out(), recipe()));
}

void TrainingJob::start_node(const std::string& host) {
  nodes_[host] = &start(host, "troupe node --listen 0.0.0.0:7001 " + node_flags());
  node(host).address();
}

void TrainingJob::kill_node(const std::string& host) {
  send_signal(node(host), SIGKILL);
  nodes_.at(host)->wait();
}

void TrainingJob::start_driver() {
  Names list;
  for (const std::string& host : settings_.nodes) list.push_back(node_address(host));
  const std::string flags = fmt::format("--nodes {} {}", fmt::join(list, ","), node_flags());

  std::string status;
  const auto all_are_free = [&] {
    status = run("desk", fmt::format("sh -c 'troupe status --json {} || true'", flags));
    return occurrences(status, R"("jobs":[])") == std::ssize(list);
  };
  if (!eventually(all_are_free)) throw Error("not every node has become free: {}", status);
  driver_ = &start(
      "desk",
      fmt::format("troupe train --out run --resume --checkpoint-every 7 --metrics metrics {} {}",
                  flags, recipe()));
}

int TrainingJob::await_driver_end() {
  if (!leash_->until([&] { return !is_running(driver().pid()); }))
    fail_awaiting("the driver's end");
  leash_->catch_up();
  return driver_->wait();
}

void TrainingJob::fail_awaiting(const std::string& event) const {
  constexpr size_t most_bytes = 6000;
  const std::string log = driver().err();
  throw Error("waited in vain for {}, at step {}. The driver {}, and its log ends:\n{}", event,
              leash_->step(), is_running(driver().pid()) ? "runs" : "has ended",
              log.substr(log.size() - std::min(log.size(), most_bytes)));
}

void TrainingJob::await(const std::string& event, const std::function<bool()>& condition) {
  bool holds = false;
  leash_->slowly_until([&] {
    holds = condition();
    return holds || !is_running(driver().pid());
  });
  if (!holds) fail_awaiting(event);
}

void TrainingJob::advance(int64_t steps) {
  leash_->catch_up();
  const int64_t due = leash_->furthest_step() + steps;
  leash_->until([&] { return leash_->step() >= due || !is_running(driver().pid()); });
  if (leash_->step() < due) fail_awaiting(fmt::format("step {}", due));
}

int64_t TrainingJob::said(std::string_view words) const {
  return occurrences(driver().err(), words);
}

Hosts::Names TrainingJob::hosts_at_work() const {
  const std::string log = driver().err();
  std::istringstream layout(log.substr(std::min(log.rfind("stage 0 is on"), log.size())));
  Names hosts;
  for (std::string line; std::getline(layout, line) && line.find(" is on ") != std::string::npos;) {
    for (const std::string& host : settings_.nodes) {
      const bool is_named = line.find(node_address(host)) != std::string::npos;
      if (is_named && std::ranges::count(hosts, host) == 0) hosts.push_back(host);
    }
  }
  return hosts;
}

}  // namespace troupe::test
