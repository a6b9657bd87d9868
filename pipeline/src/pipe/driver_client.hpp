#pragma once

#include <caf/scoped_actor.hpp>

#include "pipe/driver_actor.hpp"
#include "troupe/actors/interrupt.hpp"
#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::pipeline {

/// The caller's end of a pipe. It sends each call to the driver's actor and waits for the reply.
/// Meanwhile it runs the users' code that the driver needs: callbacks, loaders and lazy weights.
class DriverClient {
 public:
  using BatchReader = std::function<Example(int64_t step)>;

  DriverClient(Cluster& cluster, const ModelSpec& model, const PipeOptions& options);
  DriverClient(const DriverClient&) = delete;
  DriverClient& operator=(const DriverClient&) = delete;
  ~DriverClient();

  /// Builds the stages, and gives them their first state.
  void start();
  /// Throws the outcome's error.
  Outcome perform(Operation operation) { return call({std::move(operation)}); }
  /// Likewise, but after a signal it writes a checkpoint and throws `Interrupted` instead.
  Outcome run(RunBatch batch);
  /// Never throws, and never waits.
  void drop_forward(uint64_t ticket) { tell(DropForward{ticket}); }
  /// `weights` must have been checked. They are copied for the journal, unless they
  /// `can_be_reread`.
  void load(Weights weights, bool can_be_reread);
  void checkpoint();

  /// Calls `fit`, during which a recovery may read the loader's batches again through `read`.
  void with_loader(const Loader& loader, bool has_steps_left, BatchReader read,
                   const std::function<void()>& fit);

  const PipeSpec& spec() const { return spec_; }
  int64_t steps() const { return steps_; }
  const Deployed& layout() const { return layout_; }

 private:
  void tell(DriverEvent event) { caf::anon_send(driver_, ToDriver{{}, std::move(event)}); }
  Outcome call(Call call);
  void name_state();
  bool can_repeat_load(int64_t kept_bytes) const;
  void serve(Notice& notice);
  Tensor read_piece(const ReadWeight& wanted);
  void read(uint64_t id, const std::function<void(ReadDone&)>& fill);

  Cluster* cluster_;
  PipeSpec spec_;
  DriverSettings settings_;
  std::function<void(const PipeEvent&)> on_event_;
  std::function<void(const StepResult&)> on_replay_;
  WeightSource source_;
  RowReader rows_;  // Of a weight that is partly sent.
  CheckpointStore store_;
  std::optional<troupe::detail::DeferInterrupts> interrupts_;
  caf::scoped_actor self_;
  caf::actor driver_;

  BatchReader read_batch_;
  bool is_in_call_ = false;
  std::string crash_;  // Why the driver's actor has ended, if it has.
  int64_t steps_;
  Deployed layout_;
};

}  // namespace troupe::pipeline
