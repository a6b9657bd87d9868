#include "troupe/tensor/backend.hpp"

#include "cpu/backend.hpp"
#include "troupe/tensor/plugin.hpp"

namespace troupe {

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
int64_t available_memory(Device device) { return backend(device).info().free_bytes; }
void release_cached_memory(Device device) { backend(device).release_cached_memory(); }

}  // namespace troupe
