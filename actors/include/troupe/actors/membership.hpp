#pragma once

// Troupe's own, and not part of the compatibility promise.

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "troupe/actors/cluster.hpp"

namespace troupe {

/// Which of the cluster's nodes a job can use. It dials lost nodes until they answer, and has nodes
/// probe the links between them that may be cut. A pipeline's driver has one, and so has rank 0 of
/// a group of RPC workers. It reads no clock and no socket itself.
class Membership {
 public:
  using Workers = std::vector<Cluster::Worker>;

  /// What it needs from its owner. Times are in seconds.
  class Effects {
   public:
    virtual ~Effects() = default;
    virtual double time() const = 0;
    /// Has `poll` called after that long, and returns that time.
    virtual double wake_in(double seconds) = 0;
    /// Tries once to fill the place of a lost node. The outcome goes to `note_dial`.
    virtual void dial(const Cluster::Worker& lost) = 0;
    /// Has `prober` link to each of `targets`. Returns an id, other than 0, for `note_probe`.
    virtual uint64_t probe(const Cluster::Worker& prober, Workers targets) = 0;
  };

  /// `places` has every place of the cluster, and `in_service` those whose nodes are linked.
  Membership(Effects& out, const Workers& places, const Workers& in_service, double patience);

  /// Dials the places that are new, and has the nodes of those that are missing leave.
  void list(const Workers& places);
  void lose(NodeId node);
  /// The node is shutting down, and will not be chosen again. Returns it, if that is news.
  std::optional<Cluster::Worker> mark_leaving(NodeId node);
  /// No link is trusted until a probe has crossed it.
  void suspect_links();
  /// Likewise for one link, which has failed.
  void note_cut(NodeId one, NodeId other);
  /// Returns a warning, the first time that a node which has never served does not answer.
  std::optional<std::string> note_dial(int index, const std::optional<Cluster::Worker>& answered,
                                       const std::string& failure = "");
  /// A node that `is_busy` serves another driver.
  void note_probe(uint64_t id, const std::vector<NodeId>& reached, bool is_busy = false);
  /// Sends the dials and the probes that are due.
  void poll();

  /// False while local nodes restart, or while the probes of `suspect_links` are out.
  bool is_settled() const;
  /// True for a moment after the list has changed, while its new nodes are dialled and probed.
  bool awaits_newcomers() const;
  /// The largest set of nodes that all reach each other, in the order of their places. It prefers
  /// nodes that are in service. Unless `in_need`, it leaves out those on probation. It leaves out
  /// those that are leaving, too, except for `despite_leaving`.
  Workers choose(bool in_need, const std::set<NodeId>& despite_leaving = {}) const;
  /// Puts these nodes in service, and no others. Returns those that were out of service, each with
  /// whether it has served before.
  std::vector<std::pair<Cluster::Worker, bool>> adopt(const Workers& chosen);
  /// Orders them for a mesh of so many stages. A newcomer takes the position of a node that has
  /// gone, so that the other nodes keep their layers.
  Workers arrange(Workers chosen, int stages);

  Workers in_service() const;
  /// The places that the user wants the job on.
  size_t listed() const;
  /// The nodes that are linked, and are not leaving.
  std::set<NodeId> staying() const;
  /// Those that are shutting down, or have been taken off the list.
  std::set<NodeId> leaving() const;
  /// Whether a probe or a transfer between `node` and any of `others` has failed, and none since.
  bool is_cut(NodeId node, const std::set<NodeId>& others) const;

 private:
  enum class Health : uint8_t { up, lost, dialling, unchecked, leaving };

  struct Place {
    Cluster::Worker worker;
    Health health = Health::lost;
    bool is_listed = true, in_service = false, has_stage = false;
    bool was_reported = false;  // The user has been told that it does not answer.
    bool has_served = false;
    int order = worker.place;  // In a mesh.
    int dials = 0;             // Since the node was last in service.
    double due = 0;            // When to dial it, or to have it probe.

    // The later places that this node may not reach. Of two nodes the earlier dials, as its stage
    // would.
    std::set<int> unreached;
    uint64_t probe = 0;            // The probe that is out, if any.
    std::vector<int> probed;       // The places that it is to reach.
    bool is_probe_urgent = false;  // No nodes are chosen until it is answered.

    // A node that is lost soon after its return is on probation, for twice as long each time.
    int relapses = 0;
    std::optional<double> returned;
    double probation_end = 0;

    bool is_linked() const { return health != Health::lost && health != Health::dialling; }
    bool is_leaving() const { return is_linked() && (health == Health::leaving || !is_listed); }
  };

  std::optional<int> place_of(NodeId node) const;
  void dial_later(Place& place);
  void probe(Place& place);
  void withdraw(Place& place) const;

  Effects* out_;
  double patience_;
  std::vector<Place> places_;
  std::set<std::pair<int, int>> cuts_;  // The earlier place first.
  double newcomers_due_ = 0;
};

}  // namespace troupe
