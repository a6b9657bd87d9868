#pragma once

#include "rpc/mailboxes/mailbox.hpp"
#include "troupe/actors/caf/actor.hpp"

namespace troupe::rpc {

/// An actor's handling of one entry of its mailbox.
class Turn {
 public:
  static void take(Actor& actor);

 private:
  explicit Turn(Actor& actor)
      : actor_(&actor), runtime_(actor.runtime_.get()), mailbox_(actor.inbox_.get()) {}

  void handle(Delivery& delivery) const;
  AnyFuture run_handler(Delivery& delivery) const;
  void answer(Delivery& delivery, AnyFuture outcome) const;
  void fail_on_error(const AnyFuture& outcome) const;

  Actor* actor_;
  Runtime* runtime_;
  Mailbox* mailbox_;
};

}  // namespace troupe::rpc
