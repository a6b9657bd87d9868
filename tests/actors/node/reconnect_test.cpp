// `Node::connect` may be tried again and again, whatever has become of the peer or the link.

#include <csignal>
#include <future>

#include <gmock/gmock.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "echo.hpp"
#include "net/socket.hpp"
#include "relay.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

bool echoes(Inbox& inbox, NodeId node) {
  const Tensor x = randn({1000});
  const Tensors back = inbox.echo(node, {x});
  return back.size() == 1 && same_bits(back[0], x);
}

/// Takes connections, and never says a word.
struct Mute {
  Descriptor socket = actors::listening_socket({});
  HostPort address = actors::own_address(socket);

  void await_caller() const { actors::Deadline(2min).await(socket.get(), POLLIN); }
};

TEST(Reconnect, RestartedNodeIsANewNodeAtTheFirstTry) {
  std::optional<Process> peer(std::in_place, "/proc/self/exe", std::vector<std::string>{"node"});
  const HostPort address = peer->address();
  Node node({.patience = 1h});
  Inbox inbox(node);
  NodeId id = node.connect(address);
  for (int round = 0; round < 5; ++round) {
    inbox.watch(id);
    peer.emplace("/proc/self/exe",
                 std::vector<std::string>{"node", "--listen", to_string(address)});
    EXPECT_EQ(inbox.next<NodeLost>().node, id);
    peer->address();
    const NodeId next = node.connect(address);
    EXPECT_NE(std::exchange(id, next), next);
    EXPECT_TRUE(echoes(inbox, id));
  }
}

TEST(Reconnect, ThawedNodeIsTakenBackAndFailedTriesLeaveNothing) {
  const Process peer = start_node();
  Node node({.patience = 2s});
  Inbox inbox(node);
  const HostPort address = peer.address();
  const int64_t own_before = open_descriptors(::getpid());
  const NodeId id = node.connect(address);
  const int64_t linked = open_descriptors(peer.pid());
  inbox.watch(id);
  peer.signal(SIGSTOP);
  ::waitpid(peer.pid(), nullptr, WUNTRACED);
  node.exchange().send({id, "echo"}, Echo{{}, {zeros({2'000'000})}});
  EXPECT_ERROR(node.connect(address), NodeError, "did not answer for 2 s");
  EXPECT_EQ(inbox.next<NodeLost>().node, id);
  EXPECT_TRUE(eventually([&] { return open_descriptors(::getpid()) == own_before; }));

  peer.signal(SIGCONT);
  EXPECT_EQ(node.connect(address), id);
  EXPECT_TRUE(eventually([&] { return open_descriptors(peer.pid()) == linked; }));
}

TEST(Reconnect, MendedLinkIsMadeAnewAndWhatWasOnTheOldOneIsHarmless) {
  Node peer({.patience = 1h});
  Relay cable(peer.listen({}));
  Node node({.shared_memory = false, .patience = 2s});
  Inbox inbox(node);
  const NodeId id = node.connect(cable.address());
  inbox.watch(id);
  cable.cut();
  node.exchange().send({id, "echo"}, Echo{{}, {zeros({2'000'000})}});
  EXPECT_ERROR(node.connect(cable.address()), NodeError, "did not answer");
  EXPECT_EQ(inbox.next<NodeLost>().node, id);
  cable.mend();
  EXPECT_EQ(node.connect(cable.address()), id);
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(echoes(inbox, id));
}

TEST(Reconnect, LinkThatOnlyOneEndHasLostIsMadeAnew) {
  for (const Relay::End end : {Relay::End::dialler, Relay::End::target}) {
    Node peer({.patience = 1h});
    Relay cable(peer.listen({}));
    Node node({.patience = 1h});
    Inbox ours(node);
    Inbox theirs(peer);
    node.connect(cable.address());
    ours.watch(peer.id());
    theirs.watch(node.id());
    ASSERT_TRUE(echoes(theirs, node.id()));

    cable.close_only(end);
    (end == Relay::End::dialler ? ours : theirs).next<NodeLost>();
    EXPECT_EQ(node.connect(cable.address()), peer.id());
    EXPECT_THAT((end == Relay::End::dialler ? theirs : ours).next<NodeLost>().cause,
                testing::HasSubstr("link"));
    EXPECT_TRUE(echoes(ours, peer.id()));
    EXPECT_TRUE(echoes(theirs, node.id()));
  }
}

TEST(Reconnect, ManyCallsFromBothEndsAtOnceMakeOneLinkThatStays) {
  for (int round = 0; round < 20; ++round) {
    std::array<Node, 2> nodes;
    const std::array addresses{nodes[0].listen({}), nodes[1].listen({})};
    std::array<Inbox, 2> inboxes{Inbox(nodes[0]), Inbox(nodes[1])};
    std::array<std::future<void>, 6> calls;
    for (size_t i = 0; auto& call : calls) {
      call = std::async(std::launch::async, [&, from = i++ % 2] {
        inboxes[from].watch(nodes[from].connect(addresses[1 - from]));
      });
    }
    for (auto& call : calls) call.get();
    EXPECT_TRUE(echoes(inboxes[0], nodes[1].id()));
    EXPECT_TRUE(echoes(inboxes[1], nodes[0].id()));
  }
}

TEST(Reconnect, PendingCallHoldsUpNoOtherAndCanBeAbandoned) {
  const Mute mute;
  Node peer;
  const HostPort address = peer.listen({});
  Node node({.patience = 1h});
  std::stop_source stop;
  auto pending =
      std::async(std::launch::async, [&] { node.connect(mute.address, stop.get_token()); });
  mute.await_caller();
  EXPECT_EQ(node.connect(address), peer.id());
  stop.request_stop();
  EXPECT_ERROR(pending.get(), NodeError, "abandoned");
  EXPECT_ERROR(node.connect(address, stop.get_token()), NodeError, "abandoned");
}

TEST(Reconnect, CallAbandonedAtAnyMomentSpoilsNoLaterOne) {
  Node peer({.patience = 1h});
  const HostPort address = peer.listen({});
  for (auto delay = 0us; delay < 4ms; delay += 100us) {
    Node node({.patience = 1h});
    std::jthread first([&](const std::stop_token& stop) {
      try {
        node.connect(address, stop);
      } catch (const NodeError&) {
        EXPECT_TRUE(current_error_says("abandoned"));
      }
    });
    std::this_thread::sleep_for(delay);
    first.request_stop();
    Inbox inbox(node);
    EXPECT_TRUE(echoes(inbox, node.connect(address)));
  }
}

TEST(Reconnect, EndingNodeAbandonsItsPendingCalls) {
  const Mute mute;
  auto node = std::make_unique<Node>(NodeOptions{.patience = 1h});
  auto pending =
      std::async(std::launch::async, [&, &caller = *node] { caller.connect(mute.address); });
  mute.await_caller();
  node.reset();
  EXPECT_ERROR(pending.get(), NodeError, "abandoned");
}

}  // namespace
}  // namespace troupe::test
