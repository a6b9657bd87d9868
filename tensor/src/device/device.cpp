#include "troupe/tensor/device.hpp"

#include <charconv>

namespace troupe {

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : fmt::format("cuda:{}", device.index);
}

Device parse_device(std::string_view text) {
  if (text == "cpu") return {};
  Device gpu{Device::Kind::cuda};
  if (text == "cuda") return gpu;
  if (constexpr std::string_view prefix = "cuda:"; text.starts_with(prefix)) {
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data() + prefix.size(), end, gpu.index);
    if (error == std::errc{} && stop == end && gpu.index >= 0) return gpu;
  }
  throw InputError("'{}' is not a device; use cpu, cuda or a GPU's number, as in cuda:1",
                   printable(text));
}

}  // namespace troupe
