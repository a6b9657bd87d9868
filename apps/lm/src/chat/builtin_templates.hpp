#pragma once

#include <string>

#include "troupe/lm/chat.hpp"
#include "troupe/lm/tokenizer.hpp"

namespace troupe::lm {

/// Throws an `InputError` that lists the names.
ChatTemplate builtin_template(const std::string& name);

/// For a base model, which has no template but often the tokens for one.
ChatTemplate default_template(const Tokenizer& tokenizer);

}  // namespace troupe::lm
