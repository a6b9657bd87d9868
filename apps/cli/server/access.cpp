#include "server/access.hpp"

#include <algorithm>
#include <cstdlib>

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <strings.h>

#include "server/api_error.hpp"
#include "troupe/lm/text_format.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::cli {
namespace {

constexpr auto key_variable = "TROUPE_API_KEY";

bool is_loopback_host(const std::string& host) {
  in_addr v4{};
  in6_addr v6{};
  if (::inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  if (::inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return ::strcasecmp(host.c_str(), "localhost") == 0;
}

/// The host of "host", "[host]:port" or "scheme://host:port".
std::string host_in(std::string_view header) {
  if (const size_t scheme = header.find("://"); scheme != std::string_view::npos) {
    header.remove_prefix(scheme + 3);
  }
  if (header.starts_with('[')) return std::string(header.substr(1, header.find(']') - 1));
  return std::string(header.substr(0, header.find(':')));
}

/// Empty if none is given.
std::string read_key(const std::filesystem::path& path) {
  constexpr int64_t most_bytes = 1024;
  const char* variable = std::getenv(key_variable);  // NOLINT(concurrency-mt-unsafe)
  if (path.empty() && variable == nullptr) return {};
  const std::string source = path.empty() ? key_variable : path.string();
  std::string key = variable != nullptr ? variable : "";
  if (!path.empty()) {
    const InputFile file(path);
    if (file.size() > most_bytes) throw InputError("{} is over {} bytes", source, most_bytes);
    key = lm::decode_text(source, file.read(0, file.size()));
  }
  key.erase(key.find_last_not_of(" \t\n") + 1).erase(0, key.find_first_not_of(" \t\n"));
  // cpp-httplib takes a % in a header for the start of an escape.
  const auto is_plain = [](char c) { return c > ' ' && c < 0x7F && c != '%'; };
  if (key.empty() || !std::ranges::all_of(key, is_plain)) {
    throw InputError("{} must hold one key, of ASCII letters, digits and signs other than %",
                     source);
  }
  return key;
}

}  // namespace

void AccessFlags::add_to(Command& command) {
  command.option("--listen", "HOST:PORT", "Port 0 takes a free one (default: 127.0.0.1:8000)",
                 [this](const std::string& text) { address = HostPort::parse(text); });
  command.option("--api-key-file", key_file,
                 fmt::format("The key that clients must send (default: ${})", key_variable));
  command.option("--tls-cert", certificate, "The server's certificate chain, in PEM");
  command.option("--tls-key", private_key, "Its private key, in PEM");
  command.flag("--insecure", insecure, "Listen beyond loopback without a key, or without TLS");
}

Access::Access(const AccessFlags& flags, const std::string& bound_host)
    : key_(read_key(flags.key_file)),
      own_name_(flags.address.host),
      is_for_this_machine_(key_.empty() && !flags.insecure) {
  if (is_loopback_host(bound_host) || flags.insecure) return;
  if (!key_.empty() && !flags.certificate.empty()) return;
  throw InputError(
      "other machines can reach {}, so it needs --api-key-file, --tls-cert and --tls-key; "
      "--insecure does without them",
      flags.address);
}

void Access::check(std::string_view authorization, std::string_view host,
                   std::string_view origin) const {
  // Any web page can make a browser call loopback, but the browser then names the page's site.
  for (const std::string_view header : {host, origin}) {
    const std::string name = host_in(header);
    if (!is_for_this_machine_ || header.empty() || name == own_name_ || is_loopback_host(name))
      continue;
    throw ApiError({403, "foreign_site"},
                   "without a key, this server answers only requests from and for localhost");
  }
  if (key_.empty()) return;
  const std::string scheme = "Bearer ";
  const bool is_right =
      authorization.size() == scheme.size() + key_.size() &&
      ::strcasecmp(std::string(authorization.substr(0, scheme.size())).c_str(), scheme.c_str()) ==
          0 &&
      CRYPTO_memcmp(authorization.data() + scheme.size(), key_.data(), key_.size()) == 0;
  if (is_right) return;
  throw ApiError({401, "invalid_api_key"},
                 "the key is missing or wrong; send it as Authorization: Bearer KEY");
}

}  // namespace troupe::cli
