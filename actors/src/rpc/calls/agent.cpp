#include "node/actor_system.hpp"
#include "rpc/calls/calling.hpp"
#include "rpc/calls/serving.hpp"

namespace troupe::rpc {
namespace {

/// A call's errors go to its caller. Any other error comes from a malformed message, and must not
/// end the agent.
template <class T, class Handler>
auto guarded(Handler handler) {
  return [handler](T& message) {
    try {
      handler(message);
    } catch (...) {
      fmt::print(stderr, "troupe: an RPC message was dropped: {}\n", printable(current_error()));
    }
  };
}

class Agent final : public actors::NetworkActor {
 public:
  Agent(caf::actor_config& config, std::shared_ptr<Runtime> runtime)
      : NetworkActor(config), runtime_(std::move(runtime)) {}

  const char* name() const override { return "troupe.agent"; }
  void on_exit() override { runtime_.reset(); }

  caf::behavior make_behavior() override {
    Runtime& worker = *runtime_;
    return {
        guarded<Call>([&](Call& call) { serve(worker, std::move(call)); }),
        guarded<Reply>([&](Reply& reply) { take_reply(worker, std::move(reply)); }),
        guarded<Deferred>([&](auto& notice) { worker.calls.make_room(notice.call); }),
        guarded<AddHold>([&](auto& add) { worker.objects.add_hold(add.token, add.holder); }),
        guarded<DropHold>([&](auto& drop) { worker.objects.drop_hold(drop.token); }),
        guarded<EnterContext>(
            [&](auto& in) { worker.contexts.note_member(in.context, in.worker); }),
        guarded<EndContext>([&](auto& end) { worker.contexts.end(end.context); }),
        guarded<Refused>([this](auto& refused) { report(refused); }),
        guarded<Alarm>([this](auto&) { check_deadlines(); }),
        guarded<NodeLost>(
            [&](auto& lost) { worker.lose(worker.mail.rank_at(lost.node).value(), lost.cause); }),
    };
  }

 private:
  void report(const Refused& refused) const {
    if (refused.type == Call::message_name) {
      refuse_call(*runtime_, runtime_->mail.rank_at(refused.sender).value(), refused.ticket,
                  refused.error);
    } else {
      fail_call(*runtime_, refused.ticket, refused.error);
    }
  }

  /// CAF keeps every timer until it fires, so there is one for the earliest deadline alone.
  void check_deadlines() {
    const auto next = runtime_->calls.expire();
    const auto now = PendingCalls::Clock::now();
    if (!next || (alarm_ > now && alarm_ <= *next)) return;
    alarm_ = *next;
    delayed_send(this, std::chrono::ceil<std::chrono::microseconds>(*next - now), Alarm{});
  }

  std::shared_ptr<Runtime> runtime_;
  PendingCalls::Clock::time_point alarm_;
};

}  // namespace

caf::actor spawn_agent(Exchange& exchange, std::shared_ptr<Runtime> runtime) {
  return exchange.system().spawn<Agent>(std::move(runtime));
}

}  // namespace troupe::rpc
