#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace troupe::fuzz {

/// Gives some bytes to one of the readers of users' files, and returns whether it took them. It
/// throws if the reader fails in any way but an `InputError`, or gives a result that cannot be.
using Target = std::function<bool(std::string_view bytes)>;

/// By the names of their folders under corpus/.
const std::map<std::string, Target>& targets();

}  // namespace troupe::fuzz
