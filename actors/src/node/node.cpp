#include "troupe/actors/node.hpp"

#include <list>
#include <shared_mutex>

#include "limits/limits.hpp"
#include "limits/spawn_scope.hpp"
#include "net/dial.hpp"
#include "net/listener.hpp"
#include "net/socket.hpp"
#include "node/actor_system.hpp"
#include "node/endpoint.hpp"
#include "node/status.hpp"
#include "streams/stream_actor.hpp"
#include "troupe/tensor/cores.hpp"

namespace troupe {

struct Node::Impl {
  Impl(Node& node, const NodeOptions& options)
      : options(options),
        tls(actors::tls_context(Credentials::load(options.credentials))),
        exchange(node, system),
        identity(actors::own_identity(exchange.id())) {}

  void shut_down() {
    ending.request_stop();
    {
      const std::scoped_lock lock(listeners_mutex);
      listeners.clear();
    }
    exchange.end_actors();
    system.await_all_actors_done();
    const std::scoped_lock all_have_left(connecting);
    config.network->stop();
  }

  caf::actor endpoint() const { return exchange.find(actors::endpoint_name); }
  NodeId link(const HostPort& address, const std::stop_token& stop) const;

  NodeOptions options;
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
  actors::TlsContext tls;
  actors::SystemConfig config;
  // These outlive the system, since each actor removes its name from the exchange as it ends.
  Links links;
  ActiveJobs active_jobs{links};
  Exchange exchange;
  actors::PeerIdentity identity;
  caf::actor_system system{config};

  std::mutex listeners_mutex;
  std::list<actors::Listener> listeners;
  std::stop_source ending;
  std::shared_mutex connecting;  // Each call of `connect` holds a share.
};

Node::Node(const NodeOptions& options) {
  if (options.threads < 0) throw InputError("a node cannot have {} threads", options.threads);
  actors::adapt_to_limits();
  const actors::SpawnScope scope;
  impl_ = std::make_unique<Impl>(*this, options);
  try {
    links().add(id(), impl_->identity.owner);
    exchange().enroll(actors::endpoint_name,
                      actors::spawn_endpoint(exchange(), options, impl_->identity));
    actors::start_services(exchange());
  } catch (...) {
    impl_->shut_down();  // The actor system would wait for ever for the actors that did start.
    throw;
  }
}

Node::~Node() { impl_->shut_down(); }

NodeId Node::id() const { return impl_->exchange.id(); }
const NodeOptions& Node::options() const { return impl_->options; }
Links& Node::links() { return impl_->links; }
Exchange& Node::exchange() { return impl_->exchange; }
ActiveJobs& Node::active_jobs() { return impl_->active_jobs; }

HostPort Node::listen(const HostPort& address) try {
  Descriptor socket = actors::listening_socket(address);
  const uint16_t port = actors::own_address(socket).port;
  const Impl* impl = impl_.get();
  const auto admit = [impl](actors::AuthenticatedPeer peer) {
    caf::anon_send(impl->endpoint(), actors::AddConnection{{}, std::move(peer)});
  };
  const auto report = [impl, threads = stage_threads(1)] {
    return actors::status_packet(impl->active_jobs, impl->links,
                                 std::chrono::steady_clock::now() - impl->start, threads);
  };
  const std::scoped_lock lock(impl_->listeners_mutex);
  impl_->listeners.emplace_back(
      std::move(socket),
      actors::Listener::Settings{impl->tls, impl->identity, impl->options.patience, admit, report});
  return {address.host, port};
} catch (const std::exception&) {
  throw Error("cannot listen on {}: {}", address, actors::current_error_with_limits());
}

NodeId Node::Impl::link(const HostPort& address, const std::stop_token& stop) const {
  const actors::Deadline deadline(options.patience, stop);
  actors::PeerIdentity own = identity;
  own.connection = actors::random_id();
  actors::AuthenticatedPeer peer = actors::dial(tls, address, own, deadline);
  if (const std::string cause = actors::protocol_mismatch(peer.identity); !cause.empty())
    throw Error(cause);
  if (peer.identity.node == own.node) throw Error("it is this node");

  // The endpoint decides, so that the answer always agrees with what it holds.
  auto answer = std::make_shared<std::promise<NodeId>>();
  std::future<NodeId> linked = answer->get_future();
  caf::anon_send(endpoint(), actors::AddConnection{{}, std::move(peer), std::move(answer)});
  const auto abandon = [&](const std::string& cause) {
    caf::anon_send(endpoint(), actors::CancelDial{{}, own.connection, cause});
  };
  const std::stop_callback on_stop(stop, [&] { abandon(actors::abandoned_cause); });
  if (linked.wait_until(deadline.end()) == std::future_status::timeout) {
    abandon(actors::timeout_cause(options.patience));
  }
  try {
    return linked.get();
  } catch (const std::future_error&) {
    throw Error(actors::abandoned_cause);  // The endpoint has ended.
  }
}

NodeId Node::connect(const HostPort& address, const std::stop_token& stop) try {
  const std::shared_lock share(impl_->connecting);
  std::stop_source either;
  const auto relay = [&either] { either.request_stop(); };
  const std::stop_callback by_caller(stop, relay);
  const std::stop_callback by_node(impl_->ending.get_token(), relay);
  return impl_->link(address, either.get_token());
} catch (const std::exception&) {
  throw NodeError("cannot reach node {}: {}", address, actors::current_error_with_limits());
}

StreamPtr Node::new_stream(int threads, Device device) {
  if (threads < 0) throw InputError("a stream cannot have {} threads", threads);
  return actors::spawn_stream(exchange(),
                              threads == 0 ? std::max(impl_->options.threads, 1) : threads, device);
}

int Node::stage_threads(int stages) const {
  if (impl_->options.threads > 0) return impl_->options.threads;
  // Nodes that were pinned to different cores each keep all of their own.
  return std::clamp(machine_cores() / std::max(stages, 1), 1, available_cores());
}

}  // namespace troupe
