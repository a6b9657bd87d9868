#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "report/metrics.hpp"
#include "troupe/pipeline/pipe.hpp"

namespace troupe::cli {

/// A value over the steps. Neighbouring steps are averaged, so that a run of any length has at most
/// `most_points` points.
class Curve {
 public:
  static constexpr size_t most_points = 1024;

  struct Point {
    int64_t first = 0, last = 0;  ///< Steps.
    double sum = 0;
    int64_t count = 0;

    double mean() const { return sum / static_cast<double>(count); }
  };

  /// Adding a step again, as after a rollback, drops all points from that step on. A value that is
  /// not finite is left out.
  void add(int64_t step, double value);
  const std::vector<Point>& points() const { return points_; }

 private:
  std::vector<Point> points_;
  int64_t per_point_ = 1;
};

/// What the report shows of a run, across all the times that it was resumed.
class History {
 public:
  static constexpr size_t most_incidents = 1000;

  struct Incident {
    int64_t step = 0;
    std::string time, text;
  };

  /// Appends the history to `file` from now on. With `resume`, the file's earlier records are
  /// loaded first. If the file cannot be written, `on_failure` is called once, and later records
  /// are kept only in memory.
  void attach(const std::filesystem::path& file, bool resume,
              std::function<void(const Error&)> on_failure);

  void add_step(int64_t step, double loss, double tokens_per_second);
  void add_validation(int64_t step, double loss);
  void add_incident(const PipeEvent& event);

  const Curve& loss() const { return loss_; }
  const Curve& validation() const { return validation_; }
  const Curve& throughput() const { return throughput_; }
  const std::vector<Incident>& incidents() const { return incidents_; }

 private:
  void take(const nlohmann::ordered_json& record);
  void keep(const nlohmann::ordered_json& record);

  std::optional<MetricsLog> file_;
  std::function<void(const Error&)> on_failure_;
  Curve loss_, validation_, throughput_;
  std::vector<Incident> incidents_;
};

}  // namespace troupe::cli
