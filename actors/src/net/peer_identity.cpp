#include "net/peer_identity.hpp"

#include <array>
#include <climits>

#include <pwd.h>
#include <unistd.h>

namespace troupe::actors {
namespace {

constexpr uint32_t largest_packet = 1 << 20;

std::string user_name() {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  ::getpwuid_r(::getuid(), &entry, strings.data(), strings.size(), &found);
  return found == nullptr ? std::to_string(::getuid()) : found->pw_name;
}

}  // namespace

PeerIdentity own_identity(NodeId node) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  ::gethostname(host.data(), host.size() - 1);
  return {.version = TROUPE_VERSION,
          .node = node,
          .owner = fmt::format("{}@{} (process {})", user_name(), host.data(), ::getpid())};
}

std::string refusal(const PeerIdentity& identity) {
  if (identity.protocol == protocol_version) return "";
  return fmt::format("it speaks protocol {} and this program {}; run one version everywhere",
                     identity.protocol, protocol_version);
}

void write_packet(TlsSession& session, const std::string& body) {
  session.write(encode(static_cast<uint32_t>(body.size())).body + body);
}

std::optional<std::string> PacketReader::take(TlsSession& session) {
  while (filled_ < text_.size()) {
    const size_t count = session.read(std::span(text_).subspan(filled_));
    if (count == 0) return std::nullopt;
    filled_ += count;
    if (has_length_ || filled_ < text_.size()) continue;
    const auto length = decode<uint32_t>({text_});
    if (length > largest_packet) throw Error("it declares a packet of {} bytes", length);
    text_.resize(length);
    filled_ = 0;
    has_length_ = true;
  }
  return std::move(text_);
}

}  // namespace troupe::actors
