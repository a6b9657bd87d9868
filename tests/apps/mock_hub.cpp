#include "mock_hub.hpp"

#include <array>

#include <fmt/ranges.h>
#include <netinet/in.h>
#include <openssl/sha.h>
#include <sys/socket.h>

#include "support/files.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::test {
namespace {

std::string checksum(const std::string& bytes) {
  std::array<uint8_t, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

std::string git_name(const std::string& bytes) {
  const std::string object = fmt::format("blob {}", bytes.size()) + '\0' + bytes;
  std::array<uint8_t, SHA_DIGEST_LENGTH> digest{};
  SHA1(reinterpret_cast<const uint8_t*>(object.data()), object.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

std::string response(int status, const std::string& headers, const std::string& body = "") {
  return fmt::format("HTTP/1.1 {} -\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}", status,
                     body.size(), headers, body);
}

std::string read_request(int peer) {
  std::string request;
  for (char c = 0; !request.ends_with("\r\n\r\n") && ::recv(peer, &c, 1, 0) == 1;) request += c;
  return request;
}

}  // namespace

MockHub::Listener::Listener() : socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* general = reinterpret_cast<sockaddr*>(&address);
  if (::bind(socket.get(), general, size) != 0 || ::listen(socket.get(), 8) != 0) {
    throw Error("the mock cannot listen");
  }
  ::getsockname(socket.get(), general, &size);
  url = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
}

MockHub::MockHub(std::filesystem::path folder)
    : folder_(std::move(folder)),
      hub_thread_([this] { serve(hub_); }),
      store_thread_([this] { serve(store_); }) {}

MockHub::~MockHub() {
  for (const Listener* listener : {&hub_, &store_}) ::shutdown(listener->socket.get(), SHUT_RDWR);
}

void MockHub::behave(const Behaviour& behaviour) {
  const std::scoped_lock lock(mutex_);
  behaviour_ = behaviour;
}

std::vector<std::string> MockHub::take_requests() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(requests_, {});
}

void MockHub::serve(const Listener& listener) {
  while (const Descriptor peer{::accept4(listener.socket.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    const std::string request = read_request(peer.get());
    const size_t start = request.find(' ') + 1;
    const std::string path = request.substr(start, request.find(' ', start) - start);
    const std::scoped_lock lock(mutex_);
    requests_.push_back(request);
    std::string answer =
        &listener == &hub_ ? answer_as_hub(request, path) : answer_as_store(request, path);
    if (const size_t at = answer.find("Content-Length"); !behaviour_.tells_lengths)
      answer[at] = 'X';
    if (request.starts_with("HEAD")) answer.resize(answer.find("\r\n\r\n") + 4);
    ::send(peer.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
  }
}

std::string MockHub::answer_as_hub(const std::string& request, const std::string& path) {
  if (std::vector<int>& statuses = behaviour_.statuses; !statuses.empty()) {
    const int status = statuses.front();
    statuses.erase(statuses.begin());
    return response(status, status == 429 ? "Retry-After: 1\r\n" : "");
  }
  const auto refusal = [](int status, const std::string& reason) {
    return response(status, "X-Error-Code: " + reason + "\r\n", "no");
  };
  if (!path.starts_with("/org/name/resolve/") && !path.starts_with("/name/resolve/"))
    return refusal(401, "RepoNotFound");
  if (!behaviour_.token.empty() &&
      request.find("Authorization: Bearer " + behaviour_.token + "\r\n") == std::string::npos) {
    return refusal(401, "GatedRepo");
  }
  const std::string rest = path.substr(path.find("/resolve/") + 9);
  const std::string revision = rest.substr(0, rest.find('/'));
  const std::string name = rest.substr(revision.size() + 1);
  if (revision != behaviour_.branch && revision != behaviour_.commit)
    return refusal(404, "RevisionNotFound");
  if (name == behaviour_.busy_file) {
    behaviour_.busy_file.clear();
    return response(503, "");
  }
  if (!exists(folder_ / name)) return refusal(404, "EntryNotFound");

  const std::string bytes = read_file(folder_ / name);
  const std::string commit = "X-Repo-Commit: " + behaviour_.commit + "\r\n";
  if (!name.ends_with(".safetensors")) {
    return response(
        200, fmt::format("{}ETag: W/\"{}\"\r\n", commit, git_name(bytes)),
        request.starts_with("GET") && std::exchange(behaviour_.cuts_once, false) ? "{" : bytes);
  }
  return response(302,
                  fmt::format("{}X-Linked-Etag: \"{}\"\r\nX-Linked-Size: {}\r\nLocation: {}/{}\r\n",
                              commit, checksum(bytes), bytes.size(), store_.url, name),
                  "it is elsewhere");
}

std::string MockHub::answer_as_store(const std::string& request, const std::string& path) const {
  if (behaviour_.loses_files) return response(404, "");
  constexpr std::string_view range = "Range: bytes=";
  std::string bytes = read_file(folder_ / path.substr(1));
  if (behaviour_.damages) ++bytes.back();
  const size_t at = behaviour_.takes_ranges ? request.find(range) : std::string::npos;
  const size_t first = at == std::string::npos ? 0 : std::stoul(request.substr(at + range.size()));
  const std::string answer =
      response(first > 0 ? 206 : 200, "ETag: \"the-stores-own\"\r\n", bytes.substr(first));
  return answer.substr(0, behaviour_.most_bytes);
}

}  // namespace troupe::test
