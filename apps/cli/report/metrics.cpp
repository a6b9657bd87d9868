#include "report/metrics.hpp"

#include <cerrno>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include "troupe/tensor/error.hpp"

namespace troupe::cli {

MetricsLog::MetricsLog(std::filesystem::path path) : path_(std::move(path)) {
  if (path_.empty()) return;
  file_ = Descriptor(::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file_) throw InputError("cannot write {}: {}", path_.string(), system_message(errno));
}

void MetricsLog::add(const nlohmann::ordered_json& record) const {
  if (!file_) return;
  const std::string line =
      record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  errno = ENOSPC;  // What a short write means.
  if (::write(file_.get(), line.data(), line.size()) != std::ssize(line)) {
    throw Error("cannot write {}: {}", path_.string(), system_message(errno));
  }
}

}  // namespace troupe::cli
