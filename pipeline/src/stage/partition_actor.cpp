// The partition actor is a state machine that never blocks or computes. It collects what the wires
// bring, offers its stage each task whose inputs are in, and sends the results straight on.

#include "stage/stage.hpp"

namespace troupe::pipeline {
namespace {

/// From a finished task.
struct Computed : LocalMessage {
  Pass pass;
  int microbatch = 0;
  Values values;
  ValueGradients gradients;
  Ready ready;
};

/// What has come for one direction of one microbatch.
struct Arrivals {
  Values values;
  ValueGradients gradients;
  std::vector<Event> writes;  // Of the above, by other streams.
};

Activity activity_of(const Pass& pass, const Action& action) {
  using enum Activity::Kind;
  constexpr std::array kinds{forward, backward, input_gradient, weight_gradient};
  return {kinds.at(static_cast<size_t>(action.kind)),
          0,
          0,
          pass.id,
          action.partition,
          action.microbatch};
}

class PartitionActor final : public StageMember {
 public:
  PartitionActor(caf::actor_config& config, std::shared_ptr<Stage> stage, caf::actor stage_actor,
                 const Wiring& wiring, int index)
      : StageMember(config, std::move(stage)),
        stage_actor_(std::move(stage_actor)),
        index_(index),
        ports_{ports_of(wiring, false), ports_of(wiring, true)} {}

  const char* name() const override { return "troupe.partition"; }

  void on_exit() override {
    stage_actor_ = nullptr;
    waiting_.clear();
    StageMember::on_exit();
  }

  caf::behavior make_behavior() override {
    return {
        [this](const Activations& message) {
          if (message.pass.epoch == epoch_) collect(message);
        },
        [this](const Gradients& message) {
          if (message.pass.epoch == epoch_) collect(message);
        },
        [this](Computed& results) { pass_on(results); },
        [this](const Reset& reset) {
          epoch_ = reset.epoch;
          waiting_.clear();
        },
    };
  }

 private:
  /// The wires that cross the partition's border, each with the layer at its far end.
  struct Ports {
    std::map<WireId, int> in, out;
  };

  Ports ports_of(const Wiring& wiring, bool with_loss) const {
    Ports ports;
    for (const auto& [id, wire] : wiring.wires(with_loss)) {
      const bool from_here = stage().job().partition_of(wire.from) == index_;
      const bool to_here = stage().job().partition_of(wire.to) == index_;
      if (to_here && !from_here) ports.in[id] = wire.from;
      if (from_here && !to_here) ports.out[id] = wire.to;
    }
    return ports;
  }

  const Ports& ports(const Pass& pass) const { return ports_[pass.with_loss ? 1 : 0]; }

  void collect(const Activations& message) {
    const auto& [pass, microbatch, wire, batch, sent, ready] = message;
    Arrivals& arrivals = waiting_[{pass.id, microbatch}];
    arrivals.values[wire] =
        batch.repack(receive(batch.unpack(), ports(pass).in.at(wire), ready, arrivals));
    if (pass.session == 0) {
      log_arrival({Activity::Kind::activations, sent, 0, pass.id, index_, microbatch},
                  ports(pass).in.at(wire), arrivals);
    }
    if (arrivals.values.size() < ports(pass).in.size()) return;
    offer(pass, microbatch, true);
    // The loss needs no gradient from anyone, and the stream keeps its backward after its forward.
    const bool has_loss = pass.with_loss && index_ + 1 == std::ssize(stage().job().placement);
    if (has_loss && pass.for_backward) offer(pass, microbatch, false);
  }

  void collect(const Gradients& message) {
    const auto& [pass, microbatch, wire, tensors, sent, ready] = message;
    Arrivals& arrivals = waiting_[{pass.id, microbatch}];
    arrivals.gradients[wire] = receive(tensors, ports(pass).out.at(wire), ready, arrivals);
    log_arrival({Activity::Kind::gradients, sent, 0, pass.id, index_, microbatch},
                ports(pass).out.at(wire), arrivals);
    if (arrivals.gradients.size() == ports(pass).out.size()) offer(pass, microbatch, false);
  }

  void log_arrival(Activity transfer, int sender, const Arrivals& arrivals) const {
    transfer.from_stage = stage().job().stage_of(sender);
    transfer.from_partition = stage().job().partition_of(sender);
    if (sender == Wiring::driver || transfer.from_stage == stage().index()) return;
    if (stage().device().is_cpu()) {
      stage().profiler().add(transfer);
    } else {
      stage().profiler().add_when(arrivals.writes.back(), transfer);
    }
  }

  Tensors receive(Tensors tensors, int sender, const Ready& ready, Arrivals& arrivals) const {
    const int from = stage().job().stage_of(sender);
    return stage().router().receive(from, std::move(tensors), ready, arrivals.writes);
  }

  void offer(const Pass& pass, int microbatch, bool forward) {
    // Shared and then moved from, so that no copy of the task keeps the inputs alive.
    const auto arrivals = std::make_shared<Arrivals>(std::move(waiting_[{pass.id, microbatch}]));
    waiting_.erase({pass.id, microbatch});
    const auto task = [&stage = stage(), self = caf::actor_cast<caf::actor>(this), pass,
                       arrivals](const Action& action) {
      return stage.task(
          pass.epoch, [action] { return to_string(action); },
          [=, &stage](Stage::Contents& contents) {
            for (const Event& write : arrivals->writes) stage.compute_stream()->wait(write);
            std::optional<Computed> results;
            const auto compute = [&] {
              results = perform(stage, contents, pass, action, std::move(*arrivals));
            };
            // A session ends no step, so nothing would ever take its profile.
            pass.session != 0 ? compute()
                              : stage.profiler().time(activity_of(pass, action), compute);
            if (results) caf::anon_send(self, *std::move(results));
          });
    };
    send(stage_actor_, Offered{{}, pass.epoch, {pass.id, index_, microbatch, forward, task}});
  }

  /// Runs on the stream.
  static std::optional<Computed> perform(Stage& stage, Stage::Contents& contents, const Pass& pass,
                                         const Action& action, Arrivals arrivals) {
    std::optional<RoundedWeights::Scope> rounded;
    if (contents.rounded_weights) rounded.emplace(*contents.rounded_weights);
    Partition& partition = contents.partitions.at(action.partition);
    Computed results{{}, pass, action.microbatch};
    LayerRange::LayerDone done;
    if (stage.replica_sum() != nullptr && pass.ends_step &&
        action.microbatch + 1 == pass.microbatches) {
      done = [&](int layer) { stage.replica_sum()->finished(pass.epoch, layer); };
    }
    if (action.kind == Action::Kind::weight_gradient) {
      partition.weight_gradient(pass, action.microbatch, done);
      return std::nullopt;
    }
    if (action.kind == Action::Kind::forward) {
      results.values = partition.forward(pass, action.microbatch, std::move(arrivals.values),
                                         contents.observations);
    } else {
      results.gradients = partition.backward(pass, action.microbatch, std::move(arrivals.gradients),
                                             action.kind == Action::Kind::input_gradient, done);
    }
    results.ready = stage.router().mark();
    return results;
  }

  void pass_on(Computed& results) {
    const Pass& pass = results.pass;
    const Job& job = stage().job();
    for (auto& [wire, batch] : results.values) {
      const int layer = ports(pass).out.at(wire);
      stage().router().send(
          job.stage_of(layer), job.address_of(layer),
          Activations{pass, results.microbatch, wire, std::move(batch), clock_time()},
          results.ready);
    }
    for (auto& [wire, tensors] : results.gradients) {
      const int source = ports(pass).in.at(wire);
      if (source == Wiring::driver && pass.with_loss) continue;
      stage().router().send(
          job.stage_of(source), job.address_of(source),
          Gradients{pass, results.microbatch, wire, std::move(tensors), clock_time()},
          results.ready);
    }
  }

  caf::actor stage_actor_;
  int index_;
  std::array<Ports, 2> ports_;  // Without and with a loss.
  uint64_t epoch_ = stage().job().epoch;
  std::map<std::pair<uint64_t, int>, Arrivals> waiting_;  // By pass and microbatch.
};

}  // namespace

caf::actor spawn_partition(const std::shared_ptr<Stage>& stage, const caf::actor& stage_actor,
                           const Wiring& wiring, int index) {
  caf::actor actor =
      stage->exchange().system().spawn<PartitionActor>(stage, stage_actor, wiring, index);
  stage->exchange().enroll(stage->job().partition_address(index).name, actor);
  return actor;
}

}  // namespace troupe::pipeline
