#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include <nlohmann/json.hpp>

#include "node/status.hpp"

namespace troupe::actors {
namespace {

const char* health_name(NodeStatus::Health health) {
  if (health == NodeStatus::Health::up) return "up";
  return health == NodeStatus::Health::other_program ? "other program" : "unreachable";
}

std::string rough_size(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  if (mebibytes < 1) return fmt::format("{:.0f} KiB", mebibytes * 1024);
  return mebibytes < 1000 ? fmt::format("{:.0f} MiB", mebibytes)
                          : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

std::string describe_worker(const WorkerReport& worker) {
  std::string text = fmt::format("{}; actors: {}", worker.name, worker.actor_count);
  if (std::ssize(worker.actors) < worker.actor_count)
    text += fmt::format(", of which {} are listed", worker.actors.size());
  if (worker.restarts > 0) text += fmt::format("; restarts: {}", worker.restarts);
  return text;
}

nlohmann::ordered_json worker_object(const WorkerReport& worker) {
  auto actors = nlohmann::ordered_json::array();
  for (const ActorStatus& actor : worker.actors) {
    actors.push_back({{"name", actor.name},
                      {"type", actor.type},
                      {"id", fmt::to_string(actor.id)},
                      {"state", actor.state},
                      {"messages", actor.messages},
                      {"bytes", actor.bytes},
                      {"restarts", actor.restarts}});
    if (actor.parent != 0) actors.back()["parent"] = fmt::to_string(actor.parent);
  }
  return {{"name", worker.name},
          {"restarts", worker.restarts},
          {"actor_count", worker.actor_count},
          {"actors", actors}};
}

std::vector<std::string> status_row(const NodeStatus& node) {
  std::vector<std::string> row{to_string(node.address), health_name(node.health),
                               node.version.empty() ? "-" : node.version};
  std::string last = node.problem;
  if (const auto& report = node.report) {
    row.insert(row.end(), {rough_time(report->uptime_seconds), rough_size(report->resident_bytes),
                           rough_size(report->available_bytes)});
    std::string job;
    for (const ActiveJob& active : report->active_jobs)
      job += (job.empty() ? "busy: " : "; ") + to_string(active);
    if (report->worker) job += (job.empty() ? "" : "; ") + describe_worker(*report->worker);
    if (job.empty()) job = "idle";
    for (const KeptState& kept : report->kept) {
      if (kept.driver != 0 || kept.bytes == 0) continue;
      job += fmt::format("; keeps {} of a stopped job's step {}, for --resume",
                         rough_size(kept.bytes), kept.step);
    }
    last = last.empty() ? job : fmt::format("{} ({})", job, last);
  } else {
    row.insert(row.end(), 3, "-");
  }
  row.push_back(last);
  std::ranges::transform(row, row.begin(), printable);
  return row;
}

nlohmann::ordered_json status_object(const NodeStatus& node) {
  nlohmann::ordered_json object{{"address", to_string(node.address)},
                                {"health", health_name(node.health)}};
  if (!node.problem.empty()) object["problem"] = node.problem;
  if (!node.version.empty()) object["version"] = node.version;
  if (!node.report) return object;
  const auto rounded = [](double seconds) { return std::round(seconds * 1000) / 1000; };
  object["uptime_s"] = rounded(node.report->uptime_seconds);
  object["threads"] = node.report->threads;
  object["resident_bytes"] = node.report->resident_bytes;
  object["available_bytes"] = node.report->available_bytes;
  auto& jobs = object["jobs"] = nlohmann::ordered_json::array();
  for (const ActiveJob& active : node.report->active_jobs) {
    jobs.push_back({{"model", active.model},
                    {"stage", active.stage},
                    {"stages", active.stages},
                    {"driver", active.owner},
                    {"busy_s", rounded(active.seconds)},
                    {"step", active.progress.step},
                    {"joins", active.progress.joins},
                    {"moves", active.progress.moves}});
    if (!active.progress.limit.empty()) jobs.back()["limit"] = active.progress.limit;
  }
  auto& kept = object["kept"] = nlohmann::ordered_json::array();
  for (const auto& [driver, step, bytes] : node.report->kept) {
    if (bytes > 0) kept.push_back({{"step", step}, {"bytes", bytes}, {"has_driver", driver != 0}});
  }
  auto& links = object["links"] = nlohmann::ordered_json::array();
  for (const auto& [id, peer, sent, received] : node.report->links) {
    links.push_back({{"peer", peer}, {"sent_bytes", sent}, {"received_bytes", received}});
  }
  if (node.report->worker) object["worker"] = worker_object(*node.report->worker);
  return object;
}

using Rows = std::vector<std::vector<std::string>>;

/// Empty if there is only the heading.
std::string aligned(const Rows& rows) {
  if (rows.size() == 1) return "";
  std::vector<size_t> widths(rows[0].size() - 1);
  for (const auto& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string table;
  for (const auto& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) table += fmt::format("{:{}}  ", row[i], widths[i]);
    table += row.back() + '\n';
  }
  return table;
}

std::string jobs_table(const std::vector<NodeStatus>& nodes) {
  Rows rows{{"DRIVER", "STEP", "JOINS", "MOVES", "SPEED LIMITED BY"}};
  std::set<NodeId> drivers;
  for (const NodeStatus& node : nodes) {
    for (const ActiveJob& job : node.report.value_or(NodeReport()).active_jobs) {
      if (!drivers.insert(job.driver).second) continue;
      const auto& [step, joins, moves, limit] = job.progress;
      rows.push_back({printable(job.owner), fmt::to_string(step), fmt::to_string(joins),
                      fmt::to_string(moves), limit.empty() ? "-" : printable(limit)});
    }
  }
  return aligned(rows);
}

std::string links_table(const std::vector<NodeStatus>& nodes) {
  Rows rows{{"NODE", "SENT", "RECEIVED", "LINKED TO"}};
  for (const NodeStatus& node : nodes) {
    for (const LinkTraffic& link : node.report.value_or(NodeReport()).links) {
      rows.push_back({printable(to_string(node.address)), rough_size(link.sent),
                      rough_size(link.received), printable(link.peer)});
    }
  }
  return aligned(rows);
}

/// Each actor is indented under its parent, whichever worker that is on.
std::string actors_table(const std::vector<NodeStatus>& nodes) {
  struct Line {
    const ActorStatus* actor;
    const WorkerReport* worker;
    size_t depth = 0;
  };
  std::vector<Line> all;
  std::set<uint64_t> ids;
  for (const NodeStatus& node : nodes) {
    if (!node.report || !node.report->worker) continue;
    for (const ActorStatus& actor : node.report->worker->actors) {
      if (ids.insert(actor.id).second) all.push_back({&actor, &*node.report->worker});
    }
  }
  // Backwards, since lines are taken from the end. Shorter names first puts "a-9" before "a-10".
  std::ranges::sort(all, std::greater(), [](const Line& line) {
    return std::pair(line.actor->name.size(), line.actor->name);
  });
  std::map<uint64_t, std::vector<Line>> children;
  for (const Line& line : all)
    children[ids.contains(line.actor->parent) ? line.actor->parent : 0].push_back(line);

  Rows rows{{"ACTOR", "TYPE", "WORKER", "STATE", "MAILBOX", "RESTARTS"}};
  for (std::vector<Line> pending = children[0]; !pending.empty();) {
    const auto [actor, worker, depth] = pending.back();
    pending.pop_back();
    rows.push_back({std::string(2 * depth, ' ') + printable(actor->name), printable(actor->type),
                    printable(worker->name), printable(actor->state),
                    actor->messages == 0
                        ? "0"
                        : fmt::format("{} ({})", actor->messages, rough_size(actor->bytes)),
                    fmt::to_string(actor->restarts)});
    for (const Line& child : std::exchange(children[actor->id], {}))
      pending.push_back({child.actor, child.worker, depth + 1});
  }
  return aligned(rows);
}

}  // namespace

std::string rough_time(double seconds) {
  constexpr double minute = 60;
  constexpr double hour = 60 * minute;
  if (seconds < 2 * minute) return fmt::format("{:.0f} s", seconds);
  if (seconds < 2 * hour) return fmt::format("{:.0f} min", seconds / minute);
  if (seconds < 48 * hour) return fmt::format("{:.0f} h", seconds / hour);
  return fmt::format("{:.0f} days", seconds / (24 * hour));
}

std::string status_table(const std::vector<NodeStatus>& nodes) {
  Rows rows{{"NODE", "HEALTH", "VERSION", "UPTIME", "MEMORY", "AVAILABLE", "JOB"}};
  std::ranges::transform(nodes, std::back_inserter(rows), status_row);
  std::string text = aligned(rows);
  for (const std::string& table : {jobs_table(nodes), actors_table(nodes), links_table(nodes)}) {
    if (!table.empty()) text += '\n' + table;
  }
  return text;
}

std::string status_json(const std::vector<NodeStatus>& nodes) {
  nlohmann::ordered_json result;
  auto& list = result["nodes"] = nlohmann::ordered_json::array();
  for (const NodeStatus& node : nodes) list.push_back(status_object(node));
  return result.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + '\n';
}

}  // namespace troupe::actors
