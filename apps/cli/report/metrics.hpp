#pragma once

#include <filesystem>

#include <nlohmann/json_fwd.hpp>

#include "troupe/tensor/file.hpp"

namespace troupe::cli {

/// Appends JSON lines to a file, each in one write. With an empty path it does nothing.
class MetricsLog {
 public:
  explicit MetricsLog(std::filesystem::path path);

  /// A value that is not finite is written as null, since JSON has no other word for it.
  void add(const nlohmann::ordered_json& record) const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
};

}  // namespace troupe::cli
