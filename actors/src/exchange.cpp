#include <random>

#include "endpoint.hpp"
#include "troupe/actors/caf.hpp"
#include "troupe/actors/registry.hpp"

namespace troupe {
namespace {

Registry<caf::message (*)(const Parcel&)>& decoders() {
  static Registry<caf::message (*)(const Parcel&)> registry("message");
  return registry;
}

Registry<std::function<caf::actor(Exchange&)>>& services() {
  static Registry<std::function<caf::actor(Exchange&)>> registry("service");
  return registry;
}

NodeId random_id() {
  std::random_device random;
  return NodeId{random()} << 32 | random();
}

}  // namespace

Exchange::Exchange(Node& node, caf::actor_system& system)
    : node_(&node), system_(&system), id_(random_id()) {}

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

void Exchange::watch(NodeId node, const caf::actor& watcher) const {
  if (node != id_) caf::anon_send(find(actors::endpoint_name), actors::Watch{{}, node, watcher});
}

void Exchange::intercept(Courier courier) {
  const std::scoped_lock lock(mutex_);
  courier_ = std::move(courier);
}

void Exchange::deliver(const std::string& name, std::string_view type, caf::message message) const {
  auto arrive = [actor = find(name), message = std::move(message)]() mutable {
    caf::anon_send(actor, std::move(message));
  };
  const Courier courier = [this] {
    const std::scoped_lock lock(mutex_);
    return courier_;
  }();
  if (courier) {
    courier(type, std::move(arrive));
  } else {
    arrive();
  }
}

void Exchange::post(const Address& to, std::string_view type, Parcel parcel) const {
  caf::anon_send(find(actors::endpoint_name),
                 actors::Post{{}, to.node, {to.name, std::string(type), std::move(parcel)}});
}

void Exchange::end_actors() {
  const std::scoped_lock lock(mutex_);
  ending_ = true;
  for (const auto& [name, actor] : actors_) {
    caf::anon_send_exit(actor, caf::exit_reason::user_shutdown);
  }
}

void register_decoder(std::string_view name, caf::message (*decoder)(const Parcel&)) {
  decoders().add(std::string(name), decoder);
}

void register_service(const std::string& name, std::function<caf::actor(Exchange&)> spawn) {
  services().add(name, std::move(spawn));
}

caf::message actors::open(const Letter& letter) {
  return decoders().find(letter.type)(letter.parcel);
}

void actors::start_services(Exchange& exchange) {
  for (const auto& [name, spawn] : services().entries()) exchange.enroll(name, spawn(exchange));
}

}  // namespace troupe
