#include "troupe/pipeline/devices.hpp"

#include <algorithm>

#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/plugin.hpp"

namespace troupe {

Devices Devices::all_gpus() {
  Devices devices;
  devices.all_gpus_ = true;
  return devices;
}

Devices Devices::automatic() {
  Devices devices = all_gpus();
  devices.is_automatic_ = true;
  return devices;
}

bool Devices::is_cuda() const { return all_gpus_ || std::ranges::any_of(list_, &Device::is_cuda); }

bool Devices::is_mixed() const {
  return is_automatic_ || (is_cuda() && std::ranges::any_of(list_, &Device::is_cpu));
}

Devices Devices::parse(std::string_view text) {
  if (text == "auto") return automatic();
  if (text == "cuda") return all_gpus();
  std::vector<Device> list;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    list.push_back(parse_device(text.substr(start, end - start)));
    start = end + 1;
  }
  return Devices(std::move(list));
}

int Devices::local_stages() const try {
  if (!is_cuda()) return 0;
  const int present = cuda_plugin().device_count();
  // Asking for the back end of a GPU that is not there gives the reason.
  for (const Device device : list_) {
    if (device.index >= present) backend(device);
  }
  return all_gpus_ ? present : static_cast<int>(list_.size());
} catch (const InputError&) {
  if (!is_automatic_) throw;
  return 0;
}

}  // namespace troupe
