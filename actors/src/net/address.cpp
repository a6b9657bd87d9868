#include "troupe/actors/address.hpp"

#include <charconv>

namespace troupe {

HostPort HostPort::parse(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  HostPort address{.host = std::string(host)};
  const std::string_view port = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  const auto [end, error] = std::from_chars(port.begin(), port.end(), address.port);
  if (host.empty() || (!bracketed && host.find(':') != std::string_view::npos) ||
      error != std::errc() || end != port.end()) {
    throw InputError("'{}' is not HOST:PORT with a port up to 65535, such as 127.0.0.1:7001", text);
  }
  return address;
}

std::string to_string(const HostPort& address) {
  return address.host.find(':') == std::string::npos
             ? fmt::format("{}:{}", address.host, address.port)
             : fmt::format("[{}]:{}", address.host, address.port);
}

}  // namespace troupe
