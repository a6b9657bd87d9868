#include "troupe/pipeline/devices.hpp"

#include <algorithm>

#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/plugin.hpp"

namespace troupe {

Devices::Devices(std::vector<Device> list) : list_(std::move(list)) {
  if (std::ranges::adjacent_find(list_, std::not_equal_to{}, &Device::kind) != list_.end()) {
    throw InputError("a pipeline cannot mix the CPU and GPUs; list only one kind");
  }
}

Devices Devices::all_gpus() {
  Devices devices;
  devices.all_gpus_ = true;
  return devices;
}

Devices Devices::parse(std::string_view text) {
  if (text == "cuda") return all_gpus();
  std::vector<Device> list;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    list.push_back(parse_device(text.substr(start, end - start)));
    start = end + 1;
  }
  return Devices(std::move(list));
}

int Devices::local_stages() const {
  if (!is_cuda()) return 0;
  const int present = cuda_plugin().device_count();
  // Asking for the back end of a GPU that is not there gives the reason.
  for (const Device device : list_) {
    if (device.index >= present) backend(device);
  }
  return all_gpus_ ? present : static_cast<int>(list_.size());
}

}  // namespace troupe
