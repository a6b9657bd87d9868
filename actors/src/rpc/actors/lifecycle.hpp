#pragma once

// The start and the end of an instance of an actor.

#include "rpc/mailboxes/mailbox.hpp"

namespace troupe::rpc {

/// What an `Actor` takes from its start.
struct Construction {
  const Value* saved = nullptr;
  bool may_block = false;
  bool is_claimed = false;
};

/// The instance whose constructor or turn is running on the calling thread.
class [[nodiscard]] RunningActor {
 public:
  RunningActor(Mailbox& mailbox, Id instance, Construction* construction = nullptr);
  RunningActor(const RunningActor&) = delete;
  RunningActor& operator=(const RunningActor&) = delete;
  ~RunningActor();

  /// Null if there is none.
  static const RunningActor* current();
  Instance identity() const { return {mailbox->key(), instance}; }

  Mailbox* const mailbox;
  const Id instance;
  Construction* const construction;  ///< Null after the constructor.

 private:
  const RunningActor* outer_;
  std::atomic<Time>* outer_clock_;
};

/// Returns the ending as the instance's monitors and links are to hear it.
Ending end_instance(Runtime& runtime, Mailbox& mailbox, Id instance, Ending ending);

/// Makes the instance fail for an error that nobody waits for.
void crash(Runtime& runtime, Mailbox& mailbox, Id instance, const std::string& error);

}  // namespace troupe::rpc
