#pragma once

#include <filesystem>
#include <list>
#include <map>
#include <optional>
#include <string>

#include "harness/harness.hpp"

namespace troupe::test {

/// Three hosts on a network of their own, which reaches nothing else: "one" at 10.0.0.1, "two" at
/// 10.0.0.2 and "desk" at 10.0.0.9. Each is a set of namespaces, with its own name, /dev/shm, home
/// and working folder, and sees no other's files or processes. No privilege is needed, and all ends
/// with the test. The test is skipped where the system does not allow that.
class Hosts : public testing::Test {
 protected:
  void SetUp() override;

  /// Starts a line of shell there, with the project's programs in its PATH.
  Process& start(const std::string& host, const std::string& line);
  /// Likewise, and throws unless it succeeds. Returns its output.
  std::string run(const std::string& host, const std::string& line);

  /// Where the test itself finds a host's folders.
  std::filesystem::path home(const std::string& host) const { return disks_ / host / "home"; }
  std::filesystem::path work(const std::string& host) const { return disks_ / host / "work"; }

  /// Drops all packets between the two, without a word to either.
  void cut(const std::string& host, const std::string& other);
  void mend_all();

  const std::map<std::string, std::string> addresses{
      {"one", "10.0.0.1"}, {"two", "10.0.0.2"}, {"desk", "10.0.0.9"}};

 private:
  void add_host(const std::string& name);

  TempDir disks_;
  // These only keep their namespaces in being.
  std::optional<Process> switch_;
  std::map<std::string, Process> hosts_;
  std::list<Process> started_;
};

}  // namespace troupe::test
