#include "pipe/survey_cluster.hpp"

#include <caf/scoped_actor.hpp>

#include "deployment/survey.hpp"

namespace troupe {

void pipeline::check_cluster(Cluster& cluster, const Devices& devices) {
  if (!cluster.node().exchange().find(host_name)) {
    throw Error("register the models before the cluster starts");
  }
  if (!devices.is_cuda()) return;
  if (std::ssize(devices.list()) > cluster.size() && cluster.options().nodes_file.empty()) {
    throw InputError("{} GPUs are listed for {} stages; list fewer, or use more stages",
                     devices.list().size(), cluster.size());
  }
  if (cluster.options().nodes.empty()) devices.local_stages();
}

std::vector<Capacity> survey(Cluster& cluster, const Devices& devices) {
  pipeline::check_cluster(cluster, devices);
  if (cluster.workers().empty()) throw NodeError("survey: no node is left");
  Exchange& exchange = cluster.node().exchange();
  const caf::scoped_actor self(exchange.system());
  const auto handle = caf::actor_cast<caf::actor>(self);
  auto mesh = pipeline::Mesh::over(cluster.workers(), cluster.options().replicas);
  for (const NodeId node : mesh.nodes()) exchange.watch(node, handle);

  pipeline::Outbox out{exchange.enroll(fmt::format("survey/{}", handle.id()), handle)};
  pipeline::Measurements measurements;
  pipeline::NodeSurvey asking(out, mesh, measurements, devices, cluster.options().threads, 0);
  while (!asking.is_done()) {
    for (const pipeline::DriverCommand& command : std::exchange(out.commands, {})) {
      const auto& [to, message] = std::get<pipeline::SendMessage>(command);
      exchange.send(to, std::get<pipeline::Survey>(message));
    }
    self->receive([&](const pipeline::Surveyed& reply) { asking.receive(reply); },
                  [&](const pipeline::Failure& failure) {
                    throw StageError("{}: {}", mesh.describe(failure.stage), failure.cause);
                  },
                  [&](const NodeLost& lost) {
                    throw NodeError("{}, is lost: {}", mesh.describe(mesh.stage_on(lost.node)),
                                    lost.cause);
                  });
  }
  return asking.capacities();
}

}  // namespace troupe
