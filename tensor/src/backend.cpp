#include "troupe/tensor/backend.hpp"

#include "cpu/backend.hpp"

namespace troupe {

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : fmt::format("cuda:{}", device.index);
}

Backend& backend(Device device) {
  if (!device.is_cpu()) throw InputError("this build has no back end for {}; use cpu", device);
  return cpu::backend();
}

MemoryStats memory_stats(Device device) { return backend(device).memory_stats(); }
void release_cached_memory(Device device) { backend(device).release_cached_memory(); }

}  // namespace troupe
