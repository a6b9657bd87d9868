#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "troupe/pipeline/pipe.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe {

/// Steps as a trace that Perfetto opens: a track for each stage, with its work, its idle time and
/// its transfers, and an arrow for each message. The file is valid JSON after every step.
class TraceFile {
 public:
  /// Once the file is this large, it takes no more steps.
  static constexpr int64_t max_bytes = int64_t{256} << 20;

  /// Throws an `InputError` if the file cannot be opened. What it holds stays until the first step
  /// replaces it.
  explicit TraceFile(std::filesystem::path path);

  void add(const StepResult& step);
  bool is_full() const { return size_ >= max_bytes; }

 private:
  void start();
  void append(const std::string& events);

  std::filesystem::path path_;
  Descriptor file_;
  int64_t size_ = 0;  // Without the closing brackets.
  double origin_ = 0;
  uint64_t arrows_ = 0;
  std::map<std::string, int> tracks_;
};

}  // namespace troupe
