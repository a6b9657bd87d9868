#pragma once

#include <cstdint>
#include <cstdlib>
#include <map>
#include <string>

#include <dlfcn.h>

namespace troupe::emulator {

/// A launch is a kernel, a copy or a library's call. Its bytes are those of its operands, each
/// counted once, from its first element to its last.
struct Count {
  int64_t launches = 0;
  int64_t bytes = 0;
};

/// By the operation's name.
using Counts = std::map<std::string, Count>;

}  // namespace troupe::emulator

extern "C" void take_emulated_counts(troupe::emulator::Counts& counts);

namespace troupe::emulator {

/// For a program that has loaded the emulated plug-in: what it has launched since the last call.
inline Counts take_counts() {
  void* plugin = ::dlopen(std::getenv("TROUPE_CUDA_PLUGIN"), RTLD_NOW | RTLD_NOLOAD);
  Counts counts;
  reinterpret_cast<decltype(&take_emulated_counts)>(::dlsym(plugin, "take_emulated_counts"))(
      counts);
  return counts;
}

}  // namespace troupe::emulator
