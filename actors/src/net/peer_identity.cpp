#include "net/peer_identity.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <random>

#include <pwd.h>
#include <unistd.h>

namespace troupe::actors {
namespace {

std::string user_name() {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  ::getpwuid_r(::getuid(), &entry, strings.data(), strings.size(), &found);
  return found == nullptr ? std::to_string(::getuid()) : found->pw_name;
}

}  // namespace

uint64_t random_id() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>(1)(random);
}

PeerIdentity own_identity(NodeId node) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  ::gethostname(host.data(), host.size() - 1);
  return {.version = TROUPE_VERSION,
          .node = node,
          .owner = fmt::format("{}@{} (process {})", user_name(), host.data(), ::getpid())};
}

std::string protocol_mismatch(const PeerIdentity& identity) {
  if (identity.protocol == protocol_version) return "";
  return fmt::format("it speaks protocol {} and this program {}; run one version everywhere",
                     identity.protocol, protocol_version);
}

std::string program_mismatch(const std::vector<std::string>& names,
                             const std::vector<std::string>& diallers) {
  const auto [ours, theirs] = std::ranges::mismatch(names, diallers);
  if (ours == names.end() && theirs == diallers.end()) return "";
  const bool extra = theirs == diallers.end() || (ours != names.end() && *ours < *theirs);
  return fmt::format("it runs a different program, which {} the {}", extra ? "also has" : "lacks",
                     extra ? *ours : *theirs);
}

void write_packet(TlsSession& session, const std::string& body) {
  session.write(encode(static_cast<uint32_t>(body.size())).body);
  session.write(body);
}

std::optional<std::string> PacketReader::take(TlsSession& session, uint32_t max_bytes) {
  if (!body_) {
    if (!session.fill({reinterpret_cast<char*>(&length_), sizeof length_}, filled_)) return {};
    if (length_ > max_bytes) throw Error("it declares a packet of {} bytes", length_);
    body_.emplace(length_, '\0');
  }
  return session.fill(*body_, filled_) ? std::exchange(body_, std::nullopt) : std::nullopt;
}

}  // namespace troupe::actors
