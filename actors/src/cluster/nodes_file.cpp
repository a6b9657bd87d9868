#include "cluster/nodes_file.hpp"

#include <algorithm>
#include <condition_variable>
#include <sstream>
#include <variant>

#include <unicode/ucnv.h>
#include <unicode/unistr.h>

#include "troupe/tensor/file.hpp"

namespace troupe {
namespace {

constexpr int64_t most_nodes_file_bytes = 1 << 20;

/// UTF-8, unless a byte-order mark says otherwise. Every kind of line end and of space becomes the
/// plain one.
std::string plain_text(const std::string& bytes) {
  const auto size = static_cast<int32_t>(bytes.size());
  UErrorCode status = U_ZERO_ERROR;
  const char* marked = ucnv_detectUnicodeSignature(bytes.data(), size, nullptr, &status);
  icu::UnicodeString text(bytes.data(), size, marked != nullptr ? marked : "UTF-8");
  text.findAndReplace(u"\r\n", u"\n").findAndReplace(u"\r", u"\n");
  for (const char16_t* space : {u"\t", u"\u00A0", u"\uFEFF"}) text.findAndReplace(space, u" ");
  std::string utf8;
  return text.toUTF8String(utf8);
}

HostPort parse_line(const std::string& line) {
  if (line.find(',') != std::string::npos) {
    throw InputError("'{}' has a comma; put one address on each line", line);
  }
  const HostPort address = HostPort::parse(line);
  const auto is_odd = [](char c) { return c <= ' ' || c > '~' || c == '/'; };
  if (address.port == 0 || std::ranges::any_of(address.host, is_odd)) {
    throw InputError("'{}' is not one address, such as 10.0.0.1:7001", line);
  }
  return address;
}

/// A list of nodes, or the reason why there is none.
using NodesReading = std::variant<std::vector<HostPort>, std::string>;

NodesReading try_reading(const std::filesystem::path& path) try {
  return read_nodes_file(path);
} catch (const std::exception& error) {
  return error.what();
}

}  // namespace

std::vector<HostPort> read_nodes_file(const std::filesystem::path& path) {
  constexpr size_t longest_line = 300;
  const InputFile file(path);
  if (file.size() > most_nodes_file_bytes) {
    throw InputError("{} has {} bytes, but a list of nodes may have 1 MiB", path.string(),
                     file.size());
  }
  std::istringstream text(plain_text(file.read(0, file.size())));
  if (text.view().find('\0') != std::string::npos) {
    throw InputError("{} is binary, or UTF-16 without a byte-order mark", path.string());
  }
  std::vector<HostPort> nodes;
  int number = 0;
  for (std::string line; std::getline(text, line);) try {
      ++number;
      line.resize(std::min(line.find('#'), line.size()));
      line.erase(0, line.find_first_not_of(' '));
      line.resize(line.find_last_not_of(' ') + 1);
      if (line.empty()) continue;
      if (line.size() > longest_line) throw InputError("the line is too long for an address");
      const HostPort address = parse_line(line);
      if (std::ranges::count(nodes, address) == 0) nodes.push_back(address);
    } catch (const InputError& error) {
      throw InputError("{}:{}: {}", path.string(), number, error.what());
    }
  return nodes;
}

// An editor may empty the file before it writes it, so only two equal readings in a row count.
std::jthread watch_nodes_file(std::filesystem::path path, std::vector<HostPort> known,
                              std::function<void(const std::vector<HostPort>&)> on_list,
                              std::function<void(const std::string&)> on_problem) {
  return std::jthread([path = std::move(path), reported = NodesReading(std::move(known)),
                       on_list = std::move(on_list),
                       on_problem = std::move(on_problem)](const std::stop_token& stop) mutable {
    constexpr std::chrono::milliseconds interval(250);
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any pause;
    for (NodesReading last = reported;
         !pause.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); });) {
      const NodesReading reading = try_reading(path);
      if (std::exchange(last, reading) != reading || reading == reported) continue;
      reported = reading;
      if (const auto* nodes = std::get_if<std::vector<HostPort>>(&reading)) {
        on_list(*nodes);
      } else {
        on_problem(std::get<std::string>(reading));
      }
    }
  });
}

}  // namespace troupe
