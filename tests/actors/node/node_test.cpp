#include <csignal>
#include <fstream>
#include <thread>

#include <caf/actor_system_config.hpp>
#include <caf/io/middleman.hpp>
#include <caf/openssl/manager.hpp>
#include <caf/openssl/remote_actor.hpp>
#include <gmock/gmock.h>

#include "echo.hpp"
#include "net/credentials.hpp"
#include "net/socket.hpp"
#include "relay.hpp"
#include "support/expect.hpp"
#include "troupe/actors/cluster.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

caf::behavior echo_back(caf::event_based_actor* /*self*/, Exchange* exchange) {
  return {[exchange](const Echo& echo) { exchange->send(echo.sender, echo); }};
}

bool maps_shared_memory() {
  std::ifstream maps("/proc/self/maps");
  return std::string(std::istreambuf_iterator(maps), {}).find("memfd:troupe") != std::string::npos;
}

TEST(Node, TensorsCrossProcessesBitForBitByEitherTransport) {
  Tensors sent{randn({1'500'000}), randn({5, 7}).transpose(), zeros({0, 2}), randn({}),
               tensor({NAN, INFINITY, -0.F, 1e-42F})};
  for (const DType dtype :
       {DType::boolean, DType::u8, DType::i32, DType::i64, DType::f16, DType::bf16, DType::f64}) {
    sent.push_back(arange(5).to(dtype));
  }
  for (const bool shared : {true, false}) {
    Cluster cluster({.stages = 1, .node = {.shared_memory = shared}});
    const Tensors back = Inbox(cluster.node()).echo(cluster.workers()[0].node, sent);
    ASSERT_EQ(back.size(), sent.size());
    for (size_t i = 0; i < sent.size(); ++i) EXPECT_TRUE(same_bits(back[i], sent[i]));
    EXPECT_EQ(maps_shared_memory(), shared);
  }
}

TEST(Node, TensorsPassByReferenceWithinAProcess) {
  Node node;
  const Tensor x = ones({3});
  EXPECT_TRUE(Inbox(node).echo(node.id(), {x})[0].is(x));
}

TEST(Node, ConnectingAgainGivesTheSameLink) {
  const Process peer = start_node();
  Node node;
  const NodeId id = node.connect(peer.address());
  EXPECT_EQ(node.connect({"localhost", peer.address().port}), id);
  EXPECT_EQ(Inbox(node).echo(id, {ones({2})}).size(), 1);
  EXPECT_ERROR(Cluster({.nodes = {peer.address(), peer.address()}}), InputError, "are one node");
}

TEST(Node, KilledPeerIsReportedToItsWatcher) {
  const Process peer = start_node();
  Node node({.patience = 1h});
  Inbox inbox(node);
  const NodeId id = node.connect(peer.address());
  inbox.watch(id);
  peer.signal(SIGKILL);
  EXPECT_EQ(inbox.next<NodeLost>().node, id);
  inbox.watch(id);
  EXPECT_THAT(inbox.next<NodeLost>().cause, HasSubstr("no link"));
}

TEST(Node, PatientNodeIsNotLostByAnImpatientPeer) {
  const Process peer("/proc/self/exe", {"node", "--patience", "2"});
  Node node({.patience = 1h});
  const NodeId id = node.connect(peer.address());
  std::this_thread::sleep_for(3s);
  EXPECT_EQ(Inbox(node).echo(id, {ones({2})}).size(), 1);
}

// The one chunk takes over 3 s. The receiver sees no whole frame in that time, and nothing that the
// sender writes after the chunk can arrive before it.
TEST(Node, SlowLinkIsLostByNeitherEnd) {
  for (const bool sender_is_impatient : {true, false}) {
    Node receiver({.patience = sender_is_impatient ? 1h : 2s});
    Relay cable(receiver.listen({}));
    Node sender({.shared_memory = false, .patience = sender_is_impatient ? 2s : 1h});
    const NodeId id = sender.connect(cable.address());
    cable.throttle_upload(256);
    const Tensor x = randn({200'000});
    const Tensors back = Inbox(sender).echo(id, {x});
    ASSERT_EQ(back.size(), 1);
    EXPECT_TRUE(same_bits(back[0], x));
  }
}

TEST(Node, SlowLinkHoldsUpNoMessageOnAnotherLink) {
  Node far({.patience = 1h});
  Relay cable(far.listen({}));
  Node near;
  Node node({.shared_memory = false, .patience = 1h});
  node.connect(cable.address());
  cable.throttle_upload(1);
  node.exchange().send({far.id(), "echo"}, Echo{{}, {zeros({8'000'000})}});
  EXPECT_EQ(Inbox(node).echo(node.connect(near.listen({})), {ones({2})}).size(), 1);
}

TEST(Node, FrozenPeerIsLostAndHoldsNothingUp) {
  const Process peer = start_node();
  Node node({.patience = 3s});
  Inbox inbox(node);
  const NodeId id = node.connect(peer.address());
  inbox.watch(id);
  peer.signal(SIGSTOP);
  node.exchange().send({id, "echo"}, Echo{{}, {zeros({8'000'000})}});
  EXPECT_THAT(inbox.next<NodeLost>().cause, HasSubstr("did not answer for 3 s"));
  EXPECT_ERROR(Node({.patience = 200ms}).connect(peer.address()), NodeError, "did not answer");
}

TEST(Node, UnreachableAddressAndTakenPortAreNamed) {
  Node node;
  EXPECT_ERROR(node.connect(unused_address()), NodeError,
               to_string(unused_address()) + ": Connection refused");
  const HostPort address = node.listen({});
  EXPECT_ERROR(Node().listen(address), Error, to_string(address) + ": the port is taken");
  EXPECT_ERROR(node.connect(address), NodeError, "it is this node");
}

TEST(Node, StrangersAreRefusedWithoutDisturbingALiveLink) {
  const Process peer = start_node();
  const HostPort address = peer.address();
  Node member;
  const NodeId id = member.connect(address);
  // This connection hangs up at once, as a port scanner's does.
  actors::connected_socket(address, actors::Deadline(10s));

  const TempDir other;
  ASSERT_TRUE(Credentials::create(other.path()));
  EXPECT_ERROR(Node({.credentials = other.path()}).connect(address), NodeError,
               "other credentials");

  caf::actor_system_config config;
  config.load<caf::io::middleman>().load<caf::openssl::manager>();
  caf::actor_system without_certificate(config);
  EXPECT_FALSE(caf::openssl::remote_actor(without_certificate, address.host, address.port));
  EXPECT_FALSE(without_certificate.middleman().remote_actor(address.host, address.port))
      << "no TLS";

  EXPECT_EQ(Inbox(member).echo(id, {ones({2})}).size(), 1);
}

TEST(Cluster, LocalNodesSpinBrieflyUnlessTheUserHasChosen) {
  const auto environment = [] {
    const Cluster cluster({.stages = 1});
    const std::string& name = cluster.workers().front().name;
    std::ifstream file(fmt::format("/proc/{}/environ", std::stoi(name.substr(name.rfind(' ')))));
    return std::string(std::istreambuf_iterator<char>(file), {});
  };
  ::unsetenv("GOMP_SPINCOUNT");
  ::setenv("OMP_WAIT_POLICY", "active", 1);
  EXPECT_THAT(environment(), testing::Not(testing::HasSubstr("GOMP_SPINCOUNT")));
  ::unsetenv("OMP_WAIT_POLICY");
  EXPECT_THAT(environment(), testing::HasSubstr("GOMP_SPINCOUNT=1000"));
}

TEST(Cluster, LocalNodesEndWithIt) {
  std::vector<pid_t> children;
  {
    const Cluster cluster({.stages = 2});
    for (const Cluster::Worker& worker : cluster.workers()) {
      children.push_back(std::stoi(worker.name.substr(worker.name.rfind(' '))));
    }
    EXPECT_THAT(children,
                testing::AllOf(testing::SizeIs(2), testing::Each(testing::Truly(is_running))));
  }
  EXPECT_THAT(children, testing::Each(testing::Not(testing::Truly(is_running))));
}

}  // namespace
}  // namespace troupe::test

int main(int argc, char** argv) {
  troupe::register_messages<troupe::test::Echo>();
  troupe::register_service("echo", [](troupe::Exchange& exchange) -> caf::actor {
    return exchange.system().spawn(troupe::test::echo_back, &exchange);
  });
  return troupe::test::run_tests(argc, argv);
}
