#include "troupe/actors/trace_writer.hpp"

#include <cerrno>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include "troupe/tensor/error.hpp"

namespace troupe {

TraceWriter::TraceWriter(std::filesystem::path path, std::string first_process)
    : path_(std::move(path)),
      first_process_(std::move(first_process)),
      file_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666)) {
  if (!file_) throw InputError("cannot write {}: {}", path_.string(), system_message(errno));
  if (::lseek(file_.get(), 0, SEEK_END) <= 0) start();
}

void TraceWriter::add(const std::string& events) {
  if (size_ == 0) start();
  append(events);
}

std::string TraceWriter::quoted(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string TraceWriter::process_name(int process, std::string_view name) {
  return ",\n" + fmt::format(R"({{"pid":{},"ph":"M","name":"process_name","args":{{"name":{}}}}})",
                             process, quoted(name));
}

std::string TraceWriter::thread_name(int process, int thread, std::string_view name) {
  return ",\n" +
         fmt::format(R"({{"pid":{},"tid":{},"ph":"M","name":"thread_name","args":{{"name":{}}}}})",
                     process, thread, quoted(name));
}

void TraceWriter::start() {
  // A device has no length to cut, and says so with EINVAL.
  if (::ftruncate(file_.get(), 0) != 0 && errno != EINVAL) {
    throw Error("cannot write {}: {}", path_.string(), system_message(errno));
  }
  append(R"({"traceEvents":[)" + process_name(0, first_process_).substr(2));
}

// The next events overwrite the closing brackets.
void TraceWriter::append(const std::string& text) {
  const std::string closed = text + "\n]}\n";
  errno = ENOSPC;  // What a short write means.
  if (::pwrite(file_.get(), closed.data(), closed.size(), size_) != std::ssize(closed)) {
    throw Error("cannot write {}: {}", path_.string(), system_message(errno));
  }
  size_ += std::ssize(text);
}

}  // namespace troupe
