#pragma once

#include "troupe/actors/active_jobs.hpp"

namespace troupe::actors {

/// The packet with which a node answers `ask_nodes`.
std::string status_packet(const ActiveJobs& active_jobs, const Links& links,
                          std::chrono::duration<double> uptime, int threads);

/// What the command `status` prints: a table, or one line of JSON.
std::string status_table(const std::vector<NodeStatus>& nodes);
std::string status_json(const std::vector<NodeStatus>& nodes);

/// "42 s", "3 min", "5 h" or "12 days".
std::string rough_time(double seconds);

}  // namespace troupe::actors
