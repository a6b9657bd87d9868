#include "troupe/actors/node.hpp"

#include "endpoint.hpp"
#include "network.hpp"
#include "stream_actor.hpp"

namespace troupe {

struct Node::Impl {
  Impl(Node& node, const NodeOptions& options)
      : options(options), config(Credentials::load(options.credentials)), exchange(node, system) {}

  NodeOptions options;
  actors::SystemConfig config;
  Exchange exchange;  // Outlives the system, since each actor strikes out its name as it ends.
  caf::actor_system system{config};
};

Node::Node(const NodeOptions& options) {
  if (options.threads < 1)
    throw InputError("a node needs at least 1 thread, not {}", options.threads);
  impl_ = std::make_unique<Impl>(*this, options);
  exchange().enroll(actors::endpoint_name, actors::spawn_endpoint(exchange(), options));
  actors::start_services(exchange());
}

Node::~Node() {
  exchange().end_actors();
  impl_->system.await_all_actors_done();
  actors::disconnect_all(impl_->system);
}

NodeId Node::id() const { return impl_->exchange.id(); }
Exchange& Node::exchange() { return impl_->exchange; }

HostPort Node::listen(const HostPort& address) try {
  return {address.host, actors::publish(exchange().find(actors::endpoint_name), address)};
} catch (const Error& error) {
  throw Error("cannot listen on {}: {}", address, error.what());
}

NodeId Node::connect(const HostPort& address) try {
  auto answer = std::make_shared<std::promise<NodeId>>();
  std::future<NodeId> linked = answer->get_future();
  const caf::actor peer = actors::reach(impl_->system, address, impl_->options.patience);
  caf::anon_send(exchange().find(actors::endpoint_name), actors::Dial{{}, peer, std::move(answer)});
  return linked.get();  // The endpoint answers, or gives up on a silent peer.
} catch (const std::exception& error) {
  throw NodeError("cannot reach node {}: {}", address, error.what());
}

StreamPtr Node::new_stream(int threads, Device device) {
  if (threads < 0) throw InputError("a stream cannot have {} threads", threads);
  return actors::spawn_stream(exchange(), threads == 0 ? impl_->options.threads : threads, device);
}

}  // namespace troupe
