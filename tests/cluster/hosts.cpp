#include "hosts.hpp"

#include <csignal>
#include <fstream>
#include <utility>

#include <fmt/ranges.h>

#include "programs.hpp"

namespace troupe::test {
namespace {

constexpr auto system_path = "/usr/sbin:/usr/bin:/sbin:/bin";

/// Arguments of env that run `script` by way of `wrappers`, each of which executes the next.
std::vector<std::string> wrapped(const std::string& wrappers, const std::string& script) {
  return {fmt::format("PATH={}:{}", programs_folder().string(), system_path), "sh", "-c",
          fmt::format("exec {} sh -ec \"$0\"", wrappers), script};
}

std::string within(const Process& holder, const std::string& namespaces) {
  return fmt::format("nsenter --target {} --preserve-credentials --user {}", holder.pid(),
                     namespaces);
}

constexpr auto then_stay = "; echo ready; exec sleep infinity";

bool becomes_ready(const Process& holder) {
  const auto is_ready = [&] { return holder.out().ends_with("ready\n"); };
  eventually([&] { return is_ready() || !is_running(holder.pid()); });
  return is_ready();
}

}  // namespace

void Hosts::SetUp() {
  // It tries each thing that the hosts will need.
  switch_.emplace(
      "/usr/bin/env",
      wrapped("unshare --map-root-user --net",
              std::string("unshare --pid --fork --mount-proc --uts true; "
                          "ip link add name near type veth peer name far; "
                          "nft add table ip trial; "
                          "tc qdisc add dev near root tbf rate 1mbit burst 4k limit 8k; "
                          "ip link add name hub up type bridge") +
                  then_stay));
  if (!becomes_ready(*switch_)) {
    GTEST_SKIP() << "it needs user and network namespaces, iproute2 and nftables: "
                 << switch_->err();
  }
  for (const auto& [name, address] : addresses) add_host(name);
}

// Every host has its disk at the same path, which hides the others'. As on Debian, its own name is
// a loopback address to it.
void Hosts::add_host(const std::string& name) {
  std::filesystem::create_directories(home(name));
  std::filesystem::create_directories(work(name));
  std::string names = "127.0.0.1 localhost\n";
  for (const auto& [other, address] : addresses) {
    names += fmt::format("{} {}\n", other == name ? "127.0.1.1" : address, other);
  }
  write_file(disks_ / name / "hosts", names);
  const std::string script = fmt::format(
      "mount --bind '{0}/{1}/hosts' /etc/hosts; "
      "mount --bind '{0}/{1}' '{0}'; mount -t tmpfs shm /dev/shm; hostname {1}; "
      "ip link add name eth0 type veth peer name to-{1} netns {2}; "
      "nsenter --target {2} --net ip link set dev to-{1} master hub up; "
      "ip address add {3}/24 dev eth0; ip link set dev eth0 up; ip link set dev lo up; "
      "nft 'add table ip cable; add chain ip cable cuts {{ type filter hook input priority 0; }}'",
      disks_.path().string(), name, switch_->pid(), addresses.at(name));
  const auto [host, added] = hosts_.try_emplace(
      name, "/usr/bin/env",
      wrapped(within(*switch_, "") + " unshare --net --mount --uts", script + then_stay));
  if (!becomes_ready(host->second)) throw Error("cannot make {}: {}", name, host->second.err());
}

// As in a container, every program is process 1. None can find another's memory through /proc.
Process& Hosts::start(const std::string& host, const std::string& line) {
  const std::string wrappers = fmt::format(
      "{0} unshare --pid --kill-child --mount-proc "
      "env --default-signal --chdir='{1}/work' --unset=XDG_CONFIG_HOME --unset=XDG_CACHE_HOME "
      "HOME='{1}/home'",
      within(hosts_.at(host), "--net --mount --uts"), disks_.path().string());
  return started_.emplace_back("/usr/bin/env", wrapped(wrappers, "exec " + line));
}

std::string Hosts::run(const std::string& host, const std::string& line) {
  Process& process = start(host, line);
  if (process.wait() != 0) {
    throw Error("{}$ {}\n{}{}status {}", host, line, process.out(), process.err(), process.wait());
  }
  std::string out = process.out();
  started_.pop_back();
  return out;
}

void Hosts::send_signal(const Process& started, int number) {
  pid_t program = 0;
  std::ifstream(fmt::format("/proc/{0}/task/{0}/children", started.pid())) >> program;
  if (program <= 0) throw Error("the program has ended before its signal: {}", started.err());
  ::kill(program, number);
}

void Hosts::cut_one_way(const Names& senders, const Names& receivers) {
  Names sources;
  for (const std::string& sender : senders) sources.push_back(addresses.at(sender));
  for (const std::string& host : receivers) {
    run(host, fmt::format("nft 'add rule ip cable cuts ip saddr {{ {} }} drop'",
                          fmt::join(sources, ", ")));
    cut_.insert(host);
  }
}

void Hosts::cut(const Names& side, const Names& other_side) {
  cut_one_way(side, other_side);
  cut_one_way(other_side, side);
}

void Hosts::slow_down(const std::string& host, int kilobits_per_second) {
  run(host, fmt::format("tc qdisc replace dev eth0 root tbf rate {}kbit burst 4k latency 200ms",
                        kilobits_per_second));
  slowed_.insert(host);
}

void Hosts::mend_all() {
  for (const std::string& host : std::exchange(cut_, {}))
    run(host, "nft flush chain ip cable cuts");
  for (const std::string& host : std::exchange(slowed_, {}))
    run(host, "tc qdisc del dev eth0 root");
}

}  // namespace troupe::test
