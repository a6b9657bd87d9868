#pragma once

#include <memory>

#include "rpc/protocol/messages.hpp"

namespace troupe::rpc {

class Runtime;

/// One counted reference to an object that some worker owns. Its destructor tells the owner.
class Hold {
 public:
  Hold(std::weak_ptr<Runtime> runtime, const Token& token)
      : runtime_(std::move(runtime)), token_(token) {}
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold();

  /// The first hold on an object that `owner` is about to make.
  static Value::Reference first(Runtime& runtime, WorkerId owner, Id object);
  /// Takes up a hold that `pass_on` made.
  static Value::Reference adopt(Runtime& runtime, const Token& token);
  /// Gives up a hold, such as one that could not be delivered.
  static void drop(Runtime& runtime, const Token& token);

  /// A token for a further hold on the same object. The hold takes effect with `announce`, which
  /// must come before the token is sent.
  Token pass_on() const;
  static void announce(Runtime& runtime, const Token& token, WorkerId holder);

  const Token& token() const { return token_; }
  /// Throws if RPC has ended since the hold was made.
  std::shared_ptr<Runtime> runtime() const;

 private:
  std::weak_ptr<Runtime> runtime_;
  Token token_;
};

}  // namespace troupe::rpc
