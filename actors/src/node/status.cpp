#include "node/status.hpp"

#include <fstream>
#include <future>

#include "net/dial.hpp"
#include "troupe/actors/registry.hpp"

namespace troupe {
namespace {

struct StatusPacket {
  std::vector<std::string> names;
  NodeReport report;

  TROUPE_FIELDS(names, report)
};

/// From a line such as "VmRSS:  1024 kB"; 0 if there is none.
int64_t bytes_listed(const char* file, std::string_view key) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    if (line.starts_with(key)) return std::stoll(line.substr(key.size())) << 10;
  }
  return 0;
}

NodeStatus ask_node(const actors::TlsContext& tls, const actors::PeerIdentity& own,
                    const HostPort& address, std::chrono::milliseconds patience) try {
  const actors::Deadline deadline(patience);
  const auto [session, identity] = actors::dial(tls, address, own, deadline);
  NodeStatus status{.address = address,
                    .problem = actors::protocol_mismatch(identity),
                    .version = identity.version};
  if (status.problem.empty()) {
    auto packet = decode<StatusPacket>({actors::await_packet(*session, deadline)});
    // An RPC worker runs its user's program, and is none the worse for that.
    if (!packet.report.worker) {
      status.problem = actors::program_mismatch(packet.names, registered_names());
    }
    status.report = std::move(packet.report);
  }
  status.health =
      status.problem.empty() ? NodeStatus::Health::up : NodeStatus::Health::other_program;
  return status;
} catch (const Error& error) {
  return {.address = address, .problem = error.what()};
}

}  // namespace

std::string actors::status_packet(const ActiveJobs& active_jobs, const Links& links,
                                  std::chrono::duration<double> uptime, int threads) {
  const NodeReport report{uptime.count(),
                          threads,
                          bytes_listed("/proc/self/status", "VmRSS:"),
                          bytes_listed("/proc/meminfo", "MemAvailable:"),
                          active_jobs.list(),
                          active_jobs.kept(),
                          links.traffic(),
                          active_jobs.worker()};
  return encode(StatusPacket{registered_names(), report}).body;
}

std::vector<NodeStatus> ask_nodes(const std::vector<HostPort>& nodes, const NodeOptions& options) {
  const actors::TlsContext tls = actors::tls_context(Credentials::load(options.credentials));
  const actors::PeerIdentity own = actors::own_identity(0);
  std::vector<std::future<NodeStatus>> answers;
  answers.reserve(nodes.size());
  for (const HostPort& address : nodes) {
    answers.push_back(
        std::async(std::launch::async, ask_node, tls, own, address, options.patience));
  }
  std::vector<NodeStatus> statuses;
  statuses.reserve(nodes.size());
  for (auto& answer : answers) statuses.push_back(answer.get());
  return statuses;
}

}  // namespace troupe
