#include "troupe/actors/caf/exchange.hpp"

#include <algorithm>

#include "node/actor_system.hpp"
#include "node/endpoint.hpp"

namespace troupe {
namespace {

Registry<std::function<caf::actor(Exchange&)>>& services() {
  static Registry<std::function<caf::actor(Exchange&)>> registry("service");
  return registry;
}

}  // namespace

Exchange::Exchange(Node& node, caf::actor_system& system)
    : node_(&node), system_(&system), id_(actors::random_id()) {}

Address Exchange::enroll(const std::string& name, const caf::actor& actor) {
  {
    const std::scoped_lock lock(mutex_);
    if (!actors_.emplace(name, actor).second) throw Error("two actors are called '{}'", name);
    if (ending_) caf::anon_send_exit(actor, caf::exit_reason::user_shutdown);
  }
  actor->attach_functor([this, name] {
    const std::scoped_lock lock(mutex_);
    actors_.erase(name);
  });
  return {id_, name};
}

caf::actor Exchange::find(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = actors_.find(name);
  return found == actors_.end() ? nullptr : found->second;
}

std::map<std::string, caf::actor> Exchange::enrolled() const {
  const std::scoped_lock lock(mutex_);
  return actors_;
}

void Exchange::watch(NodeId node, const caf::actor& watcher) const {
  if (node != id_)
    caf::anon_send(find(actors::endpoint_name), actors::WatchNode{{}, node, watcher});
}

void Exchange::disconnect(NodeId node, std::string cause) const {
  caf::anon_send(find(actors::endpoint_name), actors::Disconnect{{}, node, std::move(cause)});
}

void Exchange::intercept(Interceptor interceptor) {
  const std::scoped_lock lock(mutex_);
  interceptor_ = std::move(interceptor);
}

void Exchange::deliver(const std::string& name, std::string_view type, caf::message message) const {
  auto arrive = [actor = find(name), message = std::move(message)]() mutable {
    caf::anon_send(actor, std::move(message));
  };
  const Interceptor interceptor = [this] {
    const std::scoped_lock lock(mutex_);
    return interceptor_;
  }();
  if (interceptor) {
    interceptor(type, std::move(arrive));
  } else {
    arrive();
  }
}

void Exchange::post(const Address& to, std::string_view type, Parcel parcel,
                    uint64_t ticket) const {
  if (!parcel.attachments.empty()) {
    throw TypeError("send: the message '{}' holds a remote reference, which only RPC can carry",
                    type);
  }
  const caf::actor endpoint = find(actors::endpoint_name);
  const bool is_short =
      parcel.body.size() < 2048 && parcel.tensors.size() <= 4 &&
      std::ranges::all_of(parcel.tensors, [](const Tensor& x) { return x.bytes() <= 512; });
  actors::SendEnvelope sent{{}, to.node, {to.name, std::string(type), std::move(parcel), ticket}};
  // Sending a short message takes less time than waking the network thread would.
  if (!endpoint || !is_short) {
    caf::anon_send(endpoint, std::move(sent));
    return;
  }
  caf::actor_cast<actors::NetworkActor*>(endpoint)->enqueue_and_run(
      caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, std::move(sent)));
}

void Exchange::end_actors() {
  const std::scoped_lock lock(mutex_);
  ending_ = true;
  for (const auto& [name, actor] : actors_) {
    caf::anon_send_exit(actor, caf::exit_reason::user_shutdown);
  }
}

void detail::register_decoder(std::string_view name, Decoder decoder) {
  actors::decoders().add(std::string(name), decoder);
}

void register_service(const std::string& name, std::function<caf::actor(Exchange&)> spawn) {
  services().add(name, std::move(spawn));
}

Registry<detail::Decoder>& actors::decoders() {
  static Registry<detail::Decoder> registry("message");
  return registry;
}

void actors::start_services(Exchange& exchange) {
  for (const auto& [name, spawn] : services().entries()) exchange.enroll(name, spawn(exchange));
}

}  // namespace troupe
