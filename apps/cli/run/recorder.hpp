#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "inputs/recipe.hpp"
#include "report/history.hpp"
#include "report/usage.hpp"
#include "troupe/pipeline/trace.hpp"

namespace troupe::cli {

/// Passes what happens in a run to everything that keeps track of it: the terminal, --metrics,
/// --trace, and the files in --out that describe the run.
class Recorder {
 public:
  Recorder(const TrainFlags& flags, const Recipe& recipe);

  void note(const std::string& line) { progress_.note(printable(line)); }
  /// Call this once the run is accepted, before its first step. A run with no step left,
  /// `is_finished`, keeps the settings that it was trained with.
  void begin(const std::string& subject, bool is_finished);
  Seconds elapsed() const { return Clock::now() - start_; }

  void step(const StepResult& result);
  void validation(int64_t step, double loss);
  void event(const PipeEvent& event);

  void summarize();
  /// A failure is only noted, since it must not hide how the run has ended.
  void write_report(const std::string& outcome);

 private:
  using Clock = std::chrono::steady_clock;

  void add_metrics(const nlohmann::ordered_json& record);
  void add_to_trace(const StepResult& result);

  const TrainFlags* flags_;
  const Recipe* recipe_;
  MetricsLog metrics_;
  std::optional<TraceFile> trace_;
  History history_;
  Usage usage_;
  Progress progress_;
  std::string subject_, settings_;
  Clock::time_point start_, last_step_;
};

}  // namespace troupe::cli
