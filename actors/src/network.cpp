#include "network.hpp"

#include <set>

#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/openssl/manager.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "frame.hpp"
#include "socket.hpp"
#include "tls.hpp"

CAF_BEGIN_TYPE_ID_BLOCK(troupe, first_custom_type_id)
CAF_ADD_TYPE_ID(troupe, (troupe::actors::Frame))
CAF_END_TYPE_ID_BLOCK(troupe)

namespace troupe::actors {
namespace {

/// The actor that owns the connections.
caf::actor broker_of(caf::actor_system& system) {
  return system.middleman().named_broker<caf::io::basp_broker>(caf::atom("BASP"));
}

/// Runs `act` on its thread.
void with_broker(caf::actor_system& system, std::function<void(caf::io::basp_broker&)> act) {
  system.middleman().backend().post([broker = broker_of(system), act = std::move(act)] {
    act(*caf::actor_cast<caf::io::basp_broker*>(broker));
  });
}

/// The broker then sees the connection fail, and cleans up as it does for any other.
void sever(caf::io::connection_handle connection) {
  ::shutdown(static_cast<int>(connection.id()), SHUT_RDWR);
}

}  // namespace

SystemConfig::SystemConfig(const Credentials& credentials) {
  load<caf::io::middleman>();
  load<caf::openssl::manager>();
  add_message_types<caf::id_block::troupe>();
  openssl_cafile = keep(credentials.authority);
  openssl_certificate = keep(credentials.certificate);
  openssl_key = keep(credentials.key);

  // Only streams compute, on threads of their own. CAF's default scheduler would poll, and so take
  // a fifth of a core from them and still answer late.
  const std::vector<std::pair<std::string, caf::config_value>> settings{
      {"scheduler.policy", caf::config_value(caf::atom("sharing"))},
      {"scheduler.max-threads", caf::config_value(2)},
      {"middleman.workers", caf::config_value(0)},
      {"logger.file-verbosity", caf::config_value(caf::atom("quiet"))},
      {"logger.console-verbosity", caf::config_value(caf::atom("quiet"))},
  };
  for (const auto& [name, value] : settings) {
    set(name, value);
    if (caf::get_if(&content, name) == nullptr) throw Error("CAF has no setting {}", name);
  }
}

// CAF reads the files again for each connection, and aborts if they are gone. So it gets copies in
// memory, which last as long as the node.
std::string SystemConfig::keep(const std::string& text) {
  const Descriptor& file = files_.emplace_back(::memfd_create("credentials", MFD_CLOEXEC));
  if (!file || ::write(file.get(), text.data(), text.size()) != std::ssize(text)) {
    throw Error("cannot hold the credentials in memory: {}", system_message(errno));
  }
  return fmt::format("/proc/self/fd/{}", file.get());
}

uint16_t publish(const caf::actor& actor, const HostPort& address) {
  caf::actor_system& system = actor->home_system();
  const caf::io::doorman_ptr doorman = tls_server(system, listening_socket(address));
  const uint16_t port = doorman->port();
  caf::anon_send(broker_of(system), caf::publish_atom_v, doorman, port,
                 caf::actor_cast<caf::strong_actor_ptr>(actor), std::set<std::string>());
  return port;
}

caf::actor reach(caf::actor_system& system, const HostPort& address,
                 std::chrono::milliseconds patience) {
  caf::actor found;
  caf::error failure = caf::sec::cannot_connect_to_node;
  if (caf::io::scribe_ptr scribe = tls_client(system, connected_socket(address, patience))) {
    const caf::scoped_actor self(system);
    self->request(broker_of(system), patience, caf::connect_atom_v, std::move(scribe), address.port)
        .receive(
            [&](const caf::node_id&, const caf::strong_actor_ptr& actor,
                const std::set<std::string>&) {
              found = caf::actor_cast<caf::actor>(actor);
              failure = caf::none;
            },
            [&](const caf::error& error) { failure = error; });
  }

  if (failure == caf::sec::request_timeout) throw NodeError(silence(patience));
  if (failure) {
    throw NodeError(
        "it is not a node, or it has other credentials; give every node the same "
        "--credentials folder");
  }
  if (!found || found.node() == system.node()) {
    throw NodeError(
        "it is this node, or has the same process id, MAC addresses and root disk, "
        "by which CAF tells nodes apart");
  }
  return found;
}

void disconnect(caf::actor_system& system, const caf::node_id& node) {
  with_broker(system, [node](caf::io::basp_broker& broker) {
    if (const auto connection = broker.instance.tbl().lookup_direct(node)) sever(*connection);
  });
}

void disconnect_all(caf::actor_system& system) {
  with_broker(system, [](caf::io::basp_broker& broker) {
    for (const auto& connection : broker.connections()) sever(connection);
  });
}

std::string silence(std::chrono::milliseconds patience) {
  return fmt::format("it did not answer for {} s", std::chrono::duration<double>(patience).count());
}

}  // namespace troupe::actors
