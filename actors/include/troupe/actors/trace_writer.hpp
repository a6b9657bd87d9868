#pragma once

// Troupe's own, and not part of the compatibility promise.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "troupe/tensor/file.hpp"

namespace troupe {

/// A file in Chrome's "Trace Event Format", which is valid JSON after every addition.
class TraceWriter {
 public:
  static constexpr int64_t max_bytes = int64_t{256} << 20;

  /// Throws an `InputError` if the file cannot be opened. What it holds stays until the first
  /// addition. `first_process` names the process with id 0.
  TraceWriter(std::filesystem::path path, std::string first_process);

  /// Each event has a comma in front.
  void add(const std::string& events);
  bool is_full() const { return size_ >= max_bytes; }

  /// Any text as a JSON string.
  static std::string quoted(std::string_view text);
  /// The events that name a process, and one of its threads.
  static std::string process_name(int process, std::string_view name);
  static std::string thread_name(int process, int thread, std::string_view name);

 private:
  void start();
  void append(const std::string& text);

  std::filesystem::path path_;
  std::string first_process_;
  Descriptor file_;
  int64_t size_ = 0;  // Without the closing brackets.
};

}  // namespace troupe
