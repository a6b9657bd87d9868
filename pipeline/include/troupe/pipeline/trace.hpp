#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "troupe/actors/trace_writer.hpp"
#include "troupe/pipeline/pipe.hpp"

namespace troupe {

/// Steps as a trace that Perfetto opens: a track for each stage, with its work, its idle time and
/// its transfers, and an arrow for each message. The file is valid JSON after every step.
class TraceFile {
 public:
  /// Once the file is this large, it takes no more steps.
  static constexpr int64_t max_bytes = TraceWriter::max_bytes;

  /// Throws an `InputError` if the file cannot be opened. What it holds stays until the first step
  /// replaces it.
  explicit TraceFile(std::filesystem::path path);

  void add(const StepResult& step);
  bool is_full() const { return file_.is_full(); }

 private:
  TraceWriter file_;
  double origin_ = 0;
  uint64_t arrows_ = 0;
  std::map<std::string, int> tracks_;
};

}  // namespace troupe
