#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "troupe/tensor/device.hpp"

namespace troupe {

/// Where a pipeline's stages compute: on the CPU, which is the default, or on GPUs. Stages take the
/// GPUs in turn, and share them if there are fewer GPUs than stages.
class Devices {
 public:
  Devices() = default;
  /// Throws an `InputError` if they mix kinds, since the weights would then depend on the split.
  explicit Devices(std::vector<Device> list);
  Devices(std::initializer_list<Device> list) : Devices(std::vector(list)) {}

  /// Every GPU of each machine that has stages.
  static Devices all_gpus();
  /// From "cpu", "cuda" for all GPUs, or a list such as "cuda:0,cuda:1".
  static Devices parse(std::string_view text);

  bool is_cuda() const { return all_gpus_ || (!list_.empty() && list_.front().is_cuda()); }
  /// Empty for all GPUs, and for the default.
  const std::vector<Device>& list() const { return list_; }

  /// For `ClusterOptions::stages` on this machine: one per GPU, or 0 on the CPU. Throws an
  /// `InputError` that says why, if this machine cannot compute on one of the devices.
  int local_stages() const;

 private:
  std::vector<Device> list_;
  bool all_gpus_ = false;
};

}  // namespace troupe
