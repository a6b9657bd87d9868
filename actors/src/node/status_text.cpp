#include <algorithm>
#include <cmath>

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
  return mebibytes < 1000 ? fmt::format("{:.0f} MiB", mebibytes)
                          : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

std::vector<std::string> status_row(const NodeStatus& node) {
  std::vector<std::string> row{to_string(node.address), health_name(node.health),
                               node.version.empty() ? "-" : node.version};
  std::string last = node.problem;
  if (const auto& report = node.report) {
    row.insert(row.end(), {rough_time(report->uptime_seconds), rough_size(report->resident_bytes),
                           rough_size(report->available_bytes)});
    std::string job = report->active_jobs.empty() ? "idle" : "";
    for (const ActiveJob& active : report->active_jobs)
      job += (job.empty() ? "busy: " : "; ") + to_string(active);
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
                    {"busy_s", rounded(active.seconds)}});
  }
  return object;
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
  std::vector<std::vector<std::string>> rows{
      {"NODE", "HEALTH", "VERSION", "UPTIME", "MEMORY", "AVAILABLE", "JOB"}};
  std::ranges::transform(nodes, std::back_inserter(rows), status_row);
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

std::string status_json(const std::vector<NodeStatus>& nodes) {
  nlohmann::ordered_json result;
  auto& list = result["nodes"] = nlohmann::ordered_json::array();
  for (const NodeStatus& node : nodes) list.push_back(status_object(node));
  return result.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + '\n';
}

}  // namespace troupe::actors
