// What a node that the test starts on loopback does with callers that are not of its cluster.

#include <csignal>
#include <list>
#include <random>

#include <gmock/gmock.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include "net/dial.hpp"
#include "net/socket.hpp"
#include "programs.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;

/// As docs/clusters.md states it.
constexpr int64_t most_growth_kib = 40 << 10;

int64_t memory_kib(const Process& process, const std::string& key) {
  const std::string status = read_file(fmt::format("/proc/{}/status", process.pid()));
  return std::stoll(status.substr(status.find(key + ':') + key.size() + 1));
}

/// All but the end of a TLS hello that is as long as OpenSSL lets one be.
std::string unfinished_hello() {
  constexpr size_t record_bytes = 1 << 14;
  const std::string record = "\x16\x03\x01\x40\x00"s + std::string(record_bytes, '\0');
  std::string hello;
  for (int i = 0; i < 7; ++i) hello += record;
  return hello.replace(5, 4, "\x01\x02\x01\x00"s);
}

class Strangers : public testing::Test {
 protected:
  Strangers() { EXPECT_TRUE(Credentials::create(other_keys.path())); }

  Descriptor call(std::string_view text = "") const {
    const actors::Deadline deadline(1min);
    Descriptor socket = actors::connected_socket(address, deadline);
    while (!text.empty()) {
      deadline.await(socket.get(), POLLOUT);
      const ssize_t count = ::send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL);
      if (count < 0 && errno != EAGAIN) break;
      text.remove_prefix(std::max<ssize_t>(count, 0));
    }
    return socket;
  }

  void send_nonsense() {
    std::vector<uint32_t> noise(1 << 14);
    std::ranges::generate(noise, std::ref(random));
    for (const std::string& text : {
             std::string(reinterpret_cast<const char*>(noise.data()),
                         noise.size() * sizeof noise[0]),
             "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"s,
             // A header of CAF's that declares 4 GiB; a TLS record and a TLS hello that are too
             // long.
             "\x02\0\0\0\xff\xff\xff\xff"s + std::string(24, '\x01'),
             "\x16\x03\x01\xff\xff"s,
             "\x16\x03\x01\x00\x04\x01\xff\xff\xff"s,
         }) {
      const Descriptor socket = call(text);
      EXPECT_NO_THROW(actors::Deadline(1min).await(socket.get(), POLLRDHUP));
    }
  }

  /// These callers do not check the node, so it is the node that must refuse.
  void show_wrong_certificates() const {
    const auto ask = [this](const actors::TlsContext& tls) {
      SSL_CTX_set_verify(tls.get(), SSL_VERIFY_NONE, nullptr);
      actors::dial(tls, address, actors::own_identity(0), actors::Deadline(1min));
    };
    EXPECT_NO_THROW(ask(actors::tls_context(Credentials::load())));
    EXPECT_ERROR(ask(foreign_tls()), Error, "unknown ca");
    const actors::TlsContext bare(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
    SSL_CTX_set_alpn_protos(bare.get(), reinterpret_cast<const unsigned char*>("\6troupe"), 7);
    EXPECT_ERROR(ask(bare), Error, "certificate required");
  }

  actors::TlsContext foreign_tls() const {
    return actors::tls_context(Credentials::load(other_keys.path()));
  }

  void expect_member_gets_in() const {
    Process status = launch(fmt::format("troupe status --patience 60 --nodes {}", address));
    EXPECT_EQ(status.wait(), 0) << status.out();
  }

  void send_crowds() const {
    for (const std::string& text : {""s, unfinished_hello()}) {
      std::vector<Descriptor> crowd(500);
      for (Descriptor& socket : crowd) socket = call(text);
      expect_member_gets_in();
    }
    // These stop halfway through a proper handshake.
    const actors::TlsContext tls = foreign_tls();
    std::list<actors::TlsSession> crowd;
    for (int i = 0; i < 500; ++i) {
      crowd.emplace_back(tls, call(), actors::TlsSession::Role::client).handshake();
    }
    expect_member_gets_in();
  }

  void try_everything() {
    send_nonsense();
    show_wrong_certificates();
    send_crowds();
  }

  std::mt19937 random{7};
  TempDir other_keys;
  Process node = launch("troupe node --patience 3600");
  HostPort address = node.address();
};

TEST_F(Strangers, GrowANodeByNoMoreThanTheStatedBound) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer holds on to freed memory";
#endif
  const int64_t before = memory_kib(node, "VmRSS");
  for (int round = 0; round < 2; ++round) try_everything();
  const int64_t growth = memory_kib(node, "VmHWM") - before;
  RecordProperty("growth_kib", std::to_string(growth));
  EXPECT_LE(growth, most_growth_kib);
  EXPECT_EQ(node.err(), "");
}

TEST_F(Strangers, DoNotDisturbAJob) {
  constexpr int steps = 60;
  const std::string job = fmt::format("{} --steps {}", tiny_steps, steps);
  const TempDir folder;
  const Process partner = launch("troupe node --patience 3600");
  std::vector<Descriptor> silent(500);
  for (Descriptor& socket : silent) socket = call();
  Process driver =
      launch(fmt::format("troupe train {0} --nodes {1},{2} --transport tcp --patience 3600 --out "
                         "{3}/out --metrics {3}/metrics",
                         job, partner.address(), address, folder.path().string()));
  ASSERT_TRUE(eventually([&] { return steps_logged(folder / "metrics") > 0; })) << driver.err();
  silent.clear();

  // One round while the job is held, so that it sees them all, and one while it runs.
  partner.signal(SIGSTOP);
  try_everything();
  partner.signal(SIGCONT);
  try_everything();

  ASSERT_EQ(driver.wait(), 0) << driver.err();
  EXPECT_EQ(steps_logged(folder / "metrics"), steps) << "none was replayed";
  EXPECT_TRUE(has_weights_of(folder / "out", job));
}

}  // namespace
}  // namespace troupe::test
