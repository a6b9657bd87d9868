#pragma once

#include <filesystem>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/harness.hpp"

namespace troupe::test {

/// Five hosts on a network of their own, which reaches nothing else: "one" to "four" at 10.0.0.1 to
/// 10.0.0.4, and "desk" at 10.0.0.9. Each is a set of namespaces, with its own name, /dev/shm, home
/// and working folder, and sees no other's files or processes. No privilege is needed, and all ends
/// with the test. The test is skipped where the system does not allow that.
class Hosts : public testing::Test {
 protected:
  using Names = std::vector<std::string>;

  void SetUp() override;

  /// Starts a line of shell there, with the project's programs in its PATH.
  Process& start(const std::string& host, const std::string& line);
  /// Likewise, and throws unless it succeeds. Returns its output.
  std::string run(const std::string& host, const std::string& line);
  /// Signals the program that `start` has started. `Process::signal` would reach only its wrapper.
  static void send_signal(const Process& started, int number);

  /// Where the test itself finds a host's folders.
  std::filesystem::path home(const std::string& host) const { return disks_ / host / "home"; }
  std::filesystem::path work(const std::string& host) const { return disks_ / host / "work"; }

  /// Drops the packets from any of `senders` to any of `receivers`, without a word to either.
  void cut_one_way(const Names& senders, const Names& receivers);
  void cut(const Names& side, const Names& other_side);
  /// Limits the rate at which a host sends.
  void slow_down(const std::string& host, int kilobits_per_second);
  /// Undoes every cut and limit.
  void mend_all();

  const std::map<std::string, std::string> addresses{{"one", "10.0.0.1"},
                                                     {"two", "10.0.0.2"},
                                                     {"three", "10.0.0.3"},
                                                     {"four", "10.0.0.4"},
                                                     {"desk", "10.0.0.9"}};

 private:
  void add_host(const std::string& name);

  TempDir disks_;
  // These only keep their namespaces in being.
  std::optional<Process> switch_;
  std::map<std::string, Process> hosts_;
  std::list<Process> started_;
  std::set<std::string> cut_, slowed_;
};

}  // namespace troupe::test
