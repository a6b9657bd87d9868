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
class [[nodiscard]] RunningActor final : public WaitObserver {
 public:
  RunningActor(Mailbox& mailbox, Id instance, Construction& construction);
  RunningActor(Mailbox& mailbox, Id instance, const caf::abstract_actor& actor);
  RunningActor(const RunningActor&) = delete;
  RunningActor& operator=(const RunningActor&) = delete;
  ~RunningActor() override;

  /// Null if there is none.
  static const RunningActor* current() { return current_; }
  Instance identity() const { return {mailbox->key(), instance}; }

  Mailbox* const mailbox;
  const Id instance;
  Construction* const construction = nullptr;  ///< Null after the constructor.

 private:
  void begin_wait(const AnyPromise& interrupt) const override;
  void end_wait() const override { mailbox->end_wait(); }

  static inline thread_local const RunningActor* current_ = nullptr;

  const caf::abstract_actor* actor_ = nullptr;
  const RunningActor* outer_ = std::exchange(current_, this);
  const WaitObserver* outer_observer_ = std::exchange(wait_observer, this);
};

/// Returns the ending as the instance's monitors and links are to hear it.
Ending end_instance(Runtime& runtime, Mailbox& mailbox, Id instance, Ending ending);

/// Makes the instance fail for an error that nobody waits for.
void crash(Runtime& runtime, Mailbox& mailbox, Id instance, const std::string& error);

}  // namespace troupe::rpc
