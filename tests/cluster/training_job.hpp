#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "harness/leash.hpp"
#include "hosts.hpp"

namespace troupe::test {

/// A run of `troupe train` whose driver is on "desk", and whose nodes are on other hosts. The test
/// sets its pace. Whatever waits here throws, with the driver's log, if it waits in vain.
///
/// The learning rate does not depend on the last step. So a job can be endless while the test waits
/// for a timer of the driver's, and be given its last step afterwards.
class TrainingJob : public Hosts {
 protected:
  static constexpr int64_t endless = 1'000'000'000;

  struct Settings {
    Names nodes;
    std::chrono::seconds patience{2};
    int64_t replicas = 1;
    int64_t steps = endless;
  };

  void begin_job(const Settings& settings);
  /// Expects the weights of an undisturbed run. An endless job is stopped, and resumed for a few
  /// last steps.
  void expect_undisturbed_end();

  void start_node(const std::string& host);
  void kill_node(const std::string& host);
  /// Resumes the job, once every node is free.
  void start_driver();
  /// Returns the driver's exit status.
  int await_driver_end();

  /// Lets the job go on until `condition` holds. `event` names the condition in the error.
  void await(const std::string& event, const std::function<bool()>& condition);
  /// Waits for that many steps that the job has never taken before.
  void advance(int64_t steps);

  /// How often the present driver has said that.
  int64_t said(std::string_view words) const;
  /// The hosts that have a stage, in the stages' order, by what the driver has said last.
  Names hosts_at_work() const;

  const Settings& settings() const { return settings_; }
  const Process& driver() const { return *driver_; }
  const Process& node(const std::string& host) const { return *nodes_.at(host); }
  Leash& leash() { return *leash_; }
  std::filesystem::path out() const { return work("desk") / "run"; }

 private:
  std::string node_address(const std::string& host) const { return addresses.at(host) + ":7001"; }
  std::string node_flags() const;
  std::string recipe() const;
  [[noreturn]] void fail_awaiting(const std::string& event) const;

  Settings settings_;
  std::optional<Leash> leash_;
  std::map<std::string, Process*> nodes_;
  Process* driver_ = nullptr;
};

}  // namespace troupe::test
