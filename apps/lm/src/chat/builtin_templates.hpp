#pragma once

#include <string>

#include "troupe/lm/chat.hpp"
#include "troupe/lm/tokenizer.hpp"

namespace troupe::lm {

/// Throws an `InputError` that lists the built-in names, if `name` is none of them.
ChatTemplate builtin_template(const std::string& name);

/// The built-in template for a base model, which has no template of its own but often has the
/// tokens for one.
ChatTemplate default_template(const Tokenizer& tokenizer);

}  // namespace troupe::lm
