#pragma once

#include <memory>
#include <string>

#include "troupe/tensor/error.hpp"

namespace troupe::cli {

/// An error with what OpenAI's format says about it.
class ApiError : public Error {
 public:
  struct Details {
    int status = 400;
    std::string code, param;  ///< Either may be empty.
  };

  ApiError(Details details, const std::string& message)
      : Error(message), details_(std::make_shared<const Details>(std::move(details))) {}

  /// For the exception that is being handled.
  static ApiError current();

  int status() const { return details_->status; }
  /// The response's body.
  std::string json() const;

 private:
  std::shared_ptr<const Details> details_;  // Shared, since copying an exception must not throw.
};

}  // namespace troupe::cli
