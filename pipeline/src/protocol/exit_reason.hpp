#pragma once

// Within a node, an actor's failure travels to its links and monitors as a CAF exit reason. CAF's
// own reason for an exception has no text, so the pipeline's actors use these.

#include <exception>
#include <string>

#include <caf/error.hpp>
#include <caf/message.hpp>
#include <caf/sec.hpp>

#include "troupe/tensor/error.hpp"

namespace troupe::pipeline {

inline std::string error_text(const std::exception_ptr& error) try {
  std::rethrow_exception(error);
} catch (...) {
  return current_error();
}

inline caf::error exit_reason_for(std::string failure) {
  return caf::make_error(caf::sec::runtime_error, std::move(failure));
}

/// The text that `exit_reason_for` put in; empty if the actor ended in good order.
inline std::string failure_in(const caf::error& reason) {
  return reason == caf::sec::runtime_error ? reason.context().get_as<std::string>(0) : "";
}

}  // namespace troupe::pipeline
