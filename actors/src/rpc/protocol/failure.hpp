#pragma once

#include <cstdint>
#include <exception>
#include <string>

#include "troupe/actors/rpc/errors.hpp"

namespace troupe::rpc {

/// An exception in a form that can be sent.
struct Failure {
  /// An exception that came from another worker keeps its origin.
  static Failure of(const std::exception_ptr& error, const std::string& worker,
                    const std::string& function);

  /// An exception that derives from `RemoteError`.
  std::exception_ptr to_exception() const;

  uint8_t kind = 0;  ///< The nearest class that every worker knows.
  RemoteError::Origin origin;

  TROUPE_FIELDS(kind, origin)
};

}  // namespace troupe::rpc
