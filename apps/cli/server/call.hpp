#pragma once

#include "generation/text_model.hpp"

namespace troupe::cli {

enum class Endpoint : uint8_t { chat, completions };

/// A call of /v1/chat/completions or /v1/completions, read and checked.
struct Call {
  /// `defaults` has the server's flags. Throws an `ApiError` or an `InputError`.
  static Call parse(Endpoint endpoint, const std::string& body, const TextModel& model,
                    const SamplingFlags& defaults, int64_t context);

  Endpoint endpoint = Endpoint::chat;
  std::vector<lm::Request> requests;  ///< One for each choice.
  int64_t choices_per_prompt = 1;
  std::vector<std::string> stop_strings;
  bool streams = false;
  bool streams_usage = false;
};

}  // namespace troupe::cli
