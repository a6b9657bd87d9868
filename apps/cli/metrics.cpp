#include "metrics.hpp"

#include <cerrno>
#include <cmath>

#include <fcntl.h>
#include <unistd.h>

#include "troupe/tensor/error.hpp"

namespace troupe::cli {

MetricsLog::MetricsLog(std::filesystem::path path) : path_(std::move(path)) {
  if (path_.empty()) return;
  file_ = Descriptor(::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file_) throw InputError("cannot write {}: {}", path_.string(), system_message(errno));
}

void MetricsLog::add(int64_t step,
                     std::initializer_list<std::pair<std::string_view, double>> values) const {
  if (!file_) return;
  std::string line = fmt::format("{{\"step\": {}", step);
  for (const auto& [name, value] : values) {
    line +=
        fmt::format(", \"{}\": {}", name, std::isfinite(value) ? fmt::to_string(value) : "null");
  }
  line += "}\n";
  errno = ENOSPC;  // What a short write means.
  if (::write(file_.get(), line.data(), line.size()) != std::ssize(line)) {
    throw Error("cannot write {}: {}", path_.string(), system_message(errno));
  }
}

}  // namespace troupe::cli
