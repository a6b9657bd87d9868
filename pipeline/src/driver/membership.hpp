#pragma once

#include <set>

#include "driver/events.hpp"

namespace troupe::pipeline {

/// Which of the cluster's nodes a job can use. It dials lost nodes until they answer, and has nodes
/// probe the links between them that may be cut.
class Membership {
 public:
  using Workers = std::vector<Cluster::Worker>;

  /// `places` has every place of the cluster, and `in_service` those whose nodes are linked.
  Membership(Outbox& out, const Workers& places, const Workers& in_service, double patience);

  void lose(NodeId node);
  /// The node is shutting down, and will not be chosen again. Returns it, if that is news.
  std::optional<Cluster::Worker> mark_leaving(NodeId node);
  /// No link is trusted until a probe has crossed it.
  void suspect_links();
  void receive(const Connected& connected);
  void receive(const Probed& probed);
  /// Sends the dials and the probes that are due.
  void poll();

  /// False while local nodes restart, or while the probes of `suspect_links` are out.
  bool is_settled() const;
  /// The largest set of nodes that all reach each other, in the order of their places. It prefers
  /// nodes that are in service. Unless `in_need`, it leaves out those on probation.
  Workers choose(bool in_need) const;
  /// Puts these nodes in service, and no others. Returns those that were out of service.
  Workers adopt(const Workers& chosen);

  Workers in_service() const;
  std::set<NodeId> leaving() const;

 private:
  enum class Health : uint8_t { up, lost, dialling, unchecked, leaving };

  struct Place {
    Cluster::Worker worker;
    Health health = Health::lost;
    bool in_service = false;
    int dials = 0;   // Since the node was last in service.
    double due = 0;  // When to dial it, or to have it probe.

    // The later places that this node may not reach. Of two nodes the earlier dials, as its stage
    // would.
    std::set<int> unreached;
    uint64_t probe = 0;            // The probe that is out, if any.
    bool is_probe_urgent = false;  // No nodes are chosen until it is answered.

    // A node that is lost soon after its return is on probation, for twice as long each time.
    int relapses = 0;
    std::optional<double> returned;
    double probation_end = 0;

    bool is_linked() const { return health != Health::lost && health != Health::dialling; }
  };

  void dial_later(Place& place);
  void probe(Place& place);
  void withdraw(Place& place) const;

  Outbox* out_;
  double patience_;
  std::vector<Place> places_;
};

}  // namespace troupe::pipeline
