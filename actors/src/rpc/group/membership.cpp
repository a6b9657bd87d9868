#include "rpc/group/membership.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "net/socket.hpp"

namespace troupe::rpc {
namespace {

std::vector<std::string> own_arguments() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> words;
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return {words.begin() + (words.empty() ? 0 : 1), words.end()};
}

std::string name_for(const Options& options, int rank) {
  if (!options.name.empty()) return options.name;
  return rank < std::ssize(options.names) ? options.names[rank] : fmt::format("worker{}", rank);
}

/// Waits until rank 0 listens, and returns the local address from which rank 0 is reached.
std::string await_rendezvous(const HostPort& rendezvous, const Options& options) {
  const auto deadline = deadline_after(options.startup);
  while (true) {
    try {
      return actors::host_towards(rendezvous, std::min(options.node.patience, options.startup));
    } catch (const Error& error) {
      if (std::chrono::steady_clock::now() > deadline) {
        throw NodeError("rank 0 did not come to {} within {} s: {}", rendezvous,
                        std::chrono::duration<double>(options.startup).count(), error.what());
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace

Membership::Membership(const Options& options, const Placement& place)
    : runtime_(std::make_shared<Runtime>(options)),
      node_(std::make_unique<Node>(options.node)),
      assembly_(std::make_unique<Assembly>(*node_)) {
  const std::vector<Member> members = place.rank == 0 ? convene(place) : enlist(place);
  for (const auto& [name, map] : options.device_maps) {
    if (std::ranges::count(members, name,
                           [](const Member& member) { return member.worker.name; }) == 0) {
      throw InputError("there is a device map for '{}', but no such worker", name);
    }
  }
  assembly_->link(members, place.rank);
  runtime_->start(*node_, members, place.rank);
  const caf::actor agent = node_->exchange().find(agent_name);
  for (const Member& member : members) node_->exchange().watch(member.node, agent);
}

// The clean-up runs on a thread of its own, so that it can be abandoned, and because this may run
// at exit, when CAF's state for the main thread is gone.
Membership::~Membership() {
  if (!node_) return;
  std::packaged_task<void()> end(
      [runtime = runtime_, assembly = std::move(assembly_), node = std::move(node_)]() mutable {
        runtime->stop();
        assembly.reset();
        node.reset();
      });
  const std::future<void> ended = end.get_future();
  std::thread thread(std::move(end));
  if (ended.wait_for(std::chrono::seconds(3)) == std::future_status::ready) {
    thread.join();
  } else {
    thread.detach();
    // Some calls are still running. Static destructors would free what they use, or wait for them,
    // so the process exits without running those destructors.
    ::on_exit(
        [](int status, void*) {
          std::fflush(nullptr);
          std::_Exit(status);
        },
        nullptr);
  }
}

Member Membership::listen(const HostPort& address, int rank) {
  return {{name_for(runtime_->options, rank), rank, node_->listen(address)}, node_->id()};
}

std::vector<Member> Membership::convene(const Placement& place) {
  const Options& options = runtime_->options;
  const HostPort& meeting = place.rendezvous;
  Member self = listen({options.host.empty() ? meeting.host : options.host, meeting.port}, 0);
  self.worker.address.host = meeting.host;
  for (int rank = 1; place.starts_others && rank < place.world_size; ++rank) {
    children_.try_emplace(
        rank, options.arguments ? *options.arguments : own_arguments(),
        std::vector{fmt::format("{}={}", rank_variable, rank),
                    fmt::format("{}={}", world_size_variable, place.world_size),
                    fmt::format("{}={}", rendezvous_variable, self.worker.address)});
  }
  return assembly_->convene(self, place.world_size, options.startup, [this] {
    for (const auto& [rank, child] : children_) {
      if (const std::string fate = child.fate({}); !fate.empty()) {
        throw NodeError("rank {} (process {}) did not start: {}", rank, child.pid(), fate);
      }
    }
  });
}

std::vector<Member> Membership::enlist(const Placement& place) {
  const Options& options = runtime_->options;
  const std::string route = await_rendezvous(place.rendezvous, options);
  Member self = listen({options.host.empty() ? route : options.host}, place.rank);
  // A wildcard is no address to give to the others.
  if (options.host == "0.0.0.0" || options.host == "::") self.worker.address.host = route;
  return assembly_->enlist(self, place, options.startup);
}

void Membership::barrier() {
  const std::scoped_lock lock(assembly_mutex_);
  runtime();
  assembly_->barrier();
}

std::vector<std::string> Membership::join() {
  const std::scoped_lock lock(assembly_mutex_);
  if (!assembly_) return {};
  std::map<int, std::string> lost =
      assembly_->adjourn([this] { return runtime_->activity->await_rest(); });
  runtime_->stop();
  assembly_.reset();
  node_.reset();

  for (const auto& [rank, child] : children_) {
    if (lost.contains(rank) && child.fate().empty()) continue;  // It is frozen, and will be killed.
    const ChildProcess::End& end = child.await_end();
    if (lost.contains(rank) || !end.is_clean) lost[rank] = end.description;
  }
  children_.clear();

  std::vector<std::string> losses;
  losses.reserve(lost.size());
  for (const auto& [rank, cause] : lost)
    losses.push_back(describe_loss(runtime_->mail.worker(rank), cause));
  return losses;
}

}  // namespace troupe::rpc
