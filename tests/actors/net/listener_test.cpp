#include "net/listener.hpp"

#include <future>

#include <gmock/gmock.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "echo.hpp"
#include "net/dial.hpp"
#include "net/socket.hpp"
#include "support/expect.hpp"
#include "troupe/actors/status.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using actors::Deadline;

void say(const Descriptor& socket, std::string_view text) {
  ::send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL);
}

bool is_hung_up(const Descriptor& socket) {
  pollfd wanted{socket.get(), POLLRDHUP, 0};
  return ::poll(&wanted, 1, 0) == 1;
}

TEST(Listener, ConnectionThatStallsIsClosed) {
  Node node({.patience = 1s});
  const HostPort address = node.listen({});
  const Descriptor silent = actors::connected_socket(address, Deadline(1min));
  const Descriptor halting = actors::connected_socket(address, Deadline(1min));
  say(halting, "\x16\x03");
  EXPECT_TRUE(eventually([&] { return is_hung_up(silent) && is_hung_up(halting); }));
}

TEST(Listener, MemberGetsPastACrowdAlsoWithFewDescriptors) {
  for (const uint32_t limit : {1024, 64}) {
    const Process peer = start_node();
    const HostPort address = peer.address();
    const rlimit descriptors{limit, limit};
    ASSERT_EQ(::prlimit(peer.pid(), RLIMIT_NOFILE, &descriptors, nullptr), 0);
    const int64_t before = open_descriptors(peer.pid());

    std::vector<Descriptor> crowd(500);
    for (Descriptor& socket : crowd) socket = actors::connected_socket(address, Deadline(1min));
    EXPECT_EQ(ask_nodes({address})[0].problem, "");
    EXPECT_LE(open_descriptors(peer.pid()) - before,
              std::min<int64_t>(actors::Listener::max_pending, limit / 4) + 1);
    Node member;
    EXPECT_EQ(Inbox(member).echo(member.connect(address), {ones({2})}).size(), 1);
  }
}

TEST(Listener, OtherCredentialsAreToldFromWhatIsNoNode) {
  const TempDir other;
  ASSERT_TRUE(Credentials::create(other.path()));
  Node foreign({.credentials = other.path()});
  Node node;
  EXPECT_ERROR(node.connect(foreign.listen({})), NodeError, "it is a node with other credentials");

  const Descriptor server = actors::listening_socket({});
  for (const char* answer : {"HTTP/1.1 400 Bad Request\r\n\r\n", ""}) {
    auto call = std::async(std::launch::async, [&] { node.connect(actors::own_address(server)); });
    Deadline(1min).await(server.get(), POLLIN);
    const Descriptor client(::accept4(server.get(), nullptr, nullptr, SOCK_CLOEXEC));
    say(client, answer);
    ::shutdown(client.get(), SHUT_WR);
    EXPECT_ERROR(call.get(), NodeError, "it is not a node");
  }
}

TEST(Listener, AnotherVersionIsNamedAndNotLetIn) {
  std::atomic<int> admitted = 0;
  Descriptor socket = actors::listening_socket({});
  const HostPort address = actors::own_address(socket);
  const actors::TlsContext tls = actors::tls_context(Credentials::load());
  const actors::PeerIdentity future{.protocol = 1000, .version = "9.9", .node = 1, .connection = 1};
  const actors::Listener listener(
      std::move(socket), {tls, future, 10s, [&](const auto&) { ++admitted; }, [] { return "?"; }});

  const NodeStatus status = ask_nodes({address})[0];
  EXPECT_EQ(status.health, NodeStatus::Health::other_program);
  EXPECT_EQ(status.version, "9.9");
  EXPECT_THAT(status.problem, testing::HasSubstr("it speaks protocol 1000"));

  actors::PeerIdentity caller = future;
  caller.node = 2;
  EXPECT_EQ(actors::dial(tls, address, caller, Deadline(1min)).identity.version, "9.9");
  EXPECT_EQ(admitted, 0);
}

}  // namespace
}  // namespace troupe::test
