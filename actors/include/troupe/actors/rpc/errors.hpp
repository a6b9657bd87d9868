#pragma once

#include <string>

#include "troupe/actors/address.hpp"

namespace troupe::rpc {

/// A call was not answered in time. Its function is not stopped.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// What a future fails with after `cancel`.
class CancelledError : public Error {
 public:
  using Error::Error;
};

/// An actor failed or ended before it had answered. It may have handled the message in part.
class ActorError : public Error {
 public:
  using Error::Error;
};

/// An extra base class of every exception that comes from another worker. The exception can also be
/// caught as the class that was thrown, if that class is Troupe's or from <stdexcept>, and
/// otherwise as an `Error`.
class RemoteError {
 public:
  struct Origin {
    std::string worker;    ///< Where it was first thrown, however many calls it has crossed since.
    std::string function;  ///< The remote function that it came out of.
    std::string type;      ///< As C++ spells it: "std::out_of_range".
    std::string text;

    TROUPE_FIELDS(worker, function, type, text)
  };

  explicit RemoteError(Origin origin) : origin_(std::move(origin)) {}
  RemoteError(const RemoteError&) = default;
  RemoteError& operator=(const RemoteError&) = default;
  virtual ~RemoteError() = default;

  const Origin& origin() const { return origin_; }
  /// All of the origin, in one line.
  virtual const char* what() const noexcept = 0;

 private:
  Origin origin_;
};

}  // namespace troupe::rpc
