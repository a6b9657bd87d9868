#pragma once

#include "events/events.hpp"
#include "troupe/actors/membership.hpp"

namespace troupe::pipeline {

/// Turns what `Membership` asks for into the driver's commands.
class MembershipEffects final : public Membership::Effects {
 public:
  explicit MembershipEffects(Outbox& out) : out_(&out) {}

  double time() const override { return out_->now; }
  double wake_in(double seconds) override { return out_->wake_in(seconds); }
  void dial(const Cluster::Worker& lost) override { out_->emit(Connect{lost}); }

  uint64_t probe(const Cluster::Worker& prober, Membership::Workers targets) override {
    const uint64_t id = out_->new_id();
    out_->send({prober.node, host_name}, Probe{out_->self, id, std::move(targets)});
    return id;
  }

 private:
  Outbox* out_;
};

}  // namespace troupe::pipeline
