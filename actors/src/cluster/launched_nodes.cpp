#include "cluster/launched_nodes.hpp"

#include <algorithm>
#include <mutex>
#include <thread>

#include <caf/after.hpp>
#include <caf/scoped_actor.hpp>
#include <fmt/ranges.h>

#include "cluster/serve.hpp"
#include "net/socket.hpp"
#include "node/endpoint.hpp"
#include "troupe/actors/interrupt.hpp"
#include "troupe/actors/links.hpp"

namespace troupe {
namespace {

using LaunchClock = std::chrono::steady_clock;

constexpr auto rendezvous_name = "launch.rendezvous";

struct RankArrived {
  int rank = 0;
  HostPort address;
  std::string rendezvous_host;  ///< By which it has reached rank 0.
  bool is_beside = false;       ///< It is on the machine of rank 0.
  std::map<std::string, std::string> job_flags;
  TROUPE_MESSAGE("launch.rank_arrived", rank, address, rendezvous_host, is_beside, job_flags)
};

bool is_loopback(const std::string& host) {
  return host.starts_with("127.") || host == "::1" || host == "localhost";
}

/// A machine may know its own name as a loopback address, as Debian's do, while the others reach it
/// by that name from outside.
std::string listening_host(const HostPort& rendezvous) {
  if (is_loopback(rendezvous.host)) return rendezvous.host;
  return rendezvous.host.find(':') == std::string::npos ? "0.0.0.0" : "::";
}

std::string remedy_for(const Launch& launch) {
  return fmt::format(
      "{} says that {} processes run this command together. They need the same credentials, and "
      "may need --rendezvous with the host of rank 0; --no-launcher makes each a job of its own",
      launch.size_variable, launch.size);
}

void expect_same_flags(const RankArrived& other, const LaunchOptions& options) {
  const auto [own, theirs] = std::ranges::mismatch(options.job_flags, other.job_flags);
  if (own == options.job_flags.end() && theirs == other.job_flags.end()) return;
  throw InputError(
      "rank {} differs from rank 0 in {}, but the {} processes of this launcher make one job; give "
      "all the same flags, or pass --no-launcher to make each a job of its own",
      other.rank, (own == options.job_flags.end() ? theirs : own)->first, options.launch.size);
}

/// Rank 0's machine may have several addresses. All its nodes get one by which another machine has
/// reached it, and so count as sharing a host.
std::vector<HostPort> addresses_of(const std::map<int, RankArrived>& ranks, uint16_t first_port) {
  std::string home = ranks.begin()->second.rendezvous_host;
  for (const auto& [rank, arrived] : ranks) {
    if (!arrived.is_beside) home = arrived.rendezvous_host;
  }
  std::vector<HostPort> nodes{{home, first_port}};
  for (const auto& [rank, arrived] : ranks) {
    nodes.push_back({arrived.is_beside ? home : arrived.address.host, arrived.address.port});
  }
  return nodes;
}

std::vector<HostPort> gather_ranks(Node& node, const LaunchOptions& options) {
  const caf::scoped_actor self(node.exchange().system());
  node.exchange().enroll(rendezvous_name, caf::actor_cast<caf::actor>(self));
  const HostPort& rendezvous = options.rendezvous.front();
  node.listen({listening_host(rendezvous), rendezvous.port});

  std::map<int, RankArrived> ranks;
  std::vector<int> missing;
  for (int rank = 1; rank < options.launch.size; ++rank) missing.push_back(rank);
  const auto deadline = LaunchClock::now() + options.startup;
  while (!missing.empty() && LaunchClock::now() < deadline) {
    self->receive(
        [&](const RankArrived& arrived) {
          if (std::erase(missing, arrived.rank) > 0) ranks[arrived.rank] = arrived;
        },
        caf::after(std::chrono::milliseconds(100)) >> [] {});
  }
  if (!missing.empty()) {
    throw NodeError("rank {} did not come to {} within {} s; {}", fmt::join(missing, ", "),
                    rendezvous, std::chrono::duration<double>(options.startup).count(),
                    remedy_for(options.launch));
  }
  for (const auto& [rank, arrived] : ranks) expect_same_flags(arrived, options);
  return addresses_of(ranks, rendezvous.port);
}

/// Returns where it has found rank 0, which may not be listening yet.
HostPort reach_rank_zero(Node& node, const LaunchOptions& options) {
  const auto deadline = LaunchClock::now() + options.startup;
  for (size_t attempt = 0; true; ++attempt) try {
      const HostPort& rendezvous = options.rendezvous[attempt % options.rendezvous.size()];
      node.connect(rendezvous);
      return rendezvous;
    } catch (const NodeError& error) {
      if (LaunchClock::now() > deadline) {
        throw NodeError("rank {} {}; {}", options.launch.rank, error.what(),
                        remedy_for(options.launch));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
}

void serve_rank_zero(Node& node, const LaunchOptions& options) {
  const HostPort rendezvous = reach_rank_zero(node, options);
  const NodeId rank_zero = node.connect(rendezvous);
  const std::string own = actors::host_towards(rendezvous, options.node.patience);
  const bool is_beside =
      is_loopback(own) || own == actors::peer_host(rendezvous, options.node.patience);
  const uint16_t port = node.listen({is_beside ? listening_host(rendezvous) : own, 0}).port;
  const detail::DeferInterrupts deferred;
  node.exchange().send(
      {rank_zero, rendezvous_name},
      RankArrived{options.launch.rank, {own, port}, rendezvous.host, is_beside, options.job_flags});

  serve(node, [&] {
    try {
      return node.links().contains(rank_zero) || node.connect(rendezvous) == rank_zero;
    } catch (const NodeError&) {
      return false;
    }
  });
  // A launcher takes death by a signal for a failure, and would kill the driver as it saves.
  detail::DeferInterrupts::take();
}

}  // namespace

void run_launched(const LaunchOptions& options,
                  const std::function<void(std::vector<HostPort>)>& drive) {
  static std::once_flag once;
  std::call_once(once, [] {
    actors::decoders().add_built_in(std::string(RankArrived::message_name),
                                    detail::Decoder::of<RankArrived>());
  });
  Node node(options.node);
  options.launch.rank == 0 ? drive(gather_ranks(node, options)) : serve_rank_zero(node, options);
}

}  // namespace troupe
