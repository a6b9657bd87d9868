#pragma once

// The emulated machine, from the environment, so that the processes that a test starts see it too.

#include <cstddef>
#include <cstdlib>

namespace troupe::emulator {

inline size_t setting(const char* name, size_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoull(text, nullptr, 10) : otherwise;
}

inline int device_count() { return static_cast<int>(setting("TROUPE_EMULATED_DEVICES", 4)); }

/// In bytes, for each device and process.
inline size_t device_memory() { return setting("TROUPE_EMULATED_MEMORY", size_t{4} << 30); }

}  // namespace troupe::emulator
