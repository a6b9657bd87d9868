#include "troupe/tensor/backend.hpp"

#include "cpu/backend.hpp"
#include "troupe/tensor/plugin.hpp"

namespace troupe {

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : fmt::format("cuda:{}", device.index);
}

Backend& backend(Device device) {
  if (device.is_cpu()) return cpu::backend();
  Plugin& plugin = cuda_plugin();
  if (const int count = plugin.device_count(); device.index < 0 || device.index >= count) {
    throw InputError("there is no {}: this process sees {} {}", device, count,
                     count == 1 ? "GPU" : "GPUs");
  }
  return plugin.backend(device.index);
}

MemoryStats memory_stats(Device device) { return backend(device).memory_stats(); }
void release_cached_memory(Device device) { backend(device).release_cached_memory(); }

}  // namespace troupe
