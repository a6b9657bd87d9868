#pragma once

#include <set>

#include "stores.hpp"

namespace troupe::simulator {

using ToNode = decltype(pipeline::SendMessage::message);

/// The hosts and stages on machines 0 to `count - 1`. They keep to protocol/messages.hpp, and throw
/// a `Violation` if the driver does not.
class Nodes {
 public:
  struct Node {
    bool is_leaving = false;
    int rivals = 0;           ///< Other drivers that it serves.
    bool will_throw = false;  ///< In its next pass.
    bool sees_folder = false;
    double slowness = 1;  ///< Of its computing.
  };

  /// `to_driver` is called in the driver's process.
  Nodes(World& world, int count, std::function<void(DriverEvent)> to_driver);

  Node& operator[](int machine) { return nodes_[machine]; }
  /// Does nothing if the machine has a process.
  void start(int machine);
  void kill(int machine, bool silently);
  /// As SIGTERM does.
  void terminate(int machine);
  int stages_on(int machine) const { return static_cast<int>(stages_[machine].size()); }

  /// Called in the process that `to` names.
  void receive(const Address& to, const ToNode& message);

  Stores stores;
  int64_t memory = INT64_MAX;  ///< Of each node.
  double pass_seconds = 0.1;
  std::function<void(int machine)> on_capture;

 private:
  /// What passes from stage to stage.
  struct Token {
    int64_t hash = 0;
    std::map<int, int64_t> inputs;  // By microbatch.
  };

  struct Stage {
    int machine = 0, index = 0;
    pipeline::Job job;
    uint64_t epoch = 0;
    std::map<int, Parameter> parameters;
    std::set<NodeId> watched;
    int dials = 0;
    bool is_busy = true, has_failed = false, has_shared = false;
    std::deque<ToNode> commands;
    std::map<uint64_t, Token> tokens;  // By pass.
    int64_t gradient = 0;
    std::vector<int64_t> shares;  // Of the other replicas.
    uint64_t snapshot = 0;
    std::vector<const int64_t*> captured;
    std::optional<pipeline::Version> version;
    std::set<int> assigned;  // Since the label.
    std::optional<pipeline::Commit> last_commit;
    bool is_prepared = false, is_orphan = false;
    StageProfile profile;
  };
  using StagePtr = std::shared_ptr<Stage>;

  void report(int machine, NodeId driver, DriverEvent event);
  void report(const Stage& stage, DriverEvent event);
  bool is_taken(int machine, NodeId driver) const;
  void probe(int machine, const pipeline::Probe& probe);
  void open(int machine, const pipeline::Start& start);
  void link(const StagePtr& stage, int peer);
  void lose(int machine, NodeId peer);
  void leave(int machine);
  void list_state(int machine, const pipeline::ListState& request);
  bool receive_for_store(int machine, const ToNode& message);

  StagePtr find(const Address& address);
  void tell(const Stage& from, int to, std::function<void(Stage&)> change);
  void receive(Stage& stage, const ToNode& message);
  void work(const StagePtr& pointer);
  bool run(const StagePtr& stage, const pipeline::Pass& pass);
  bool measure(Stage& stage);

  // In stage_state.cpp.
  void capture(Stage& stage, uint64_t snapshot);
  void write_shard(const Stage& stage, const pipeline::WriteShard& request);
  /// Carries out a command that changes the state or lends it. Returns false for any other.
  bool change_state(Stage& stage, const ToNode& command);
  static void commit(Stage& stage, const pipeline::Commit& commit);
  void adopt(Stage& stage, const pipeline::AdoptState& request);
  void go_on_alone(const StagePtr& stage);
  void retire(const StagePtr& stage, bool keeps_state);

  World* world_;
  std::function<void(DriverEvent)> to_driver_;
  std::vector<Node> nodes_;
  std::vector<std::map<std::string, StagePtr>> stages_;  // By machine and name.
};

}  // namespace troupe::simulator
