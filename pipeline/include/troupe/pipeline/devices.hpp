#pragma once

#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "troupe/tensor/device.hpp"

namespace troupe {

/// Where a pipeline's stages compute: on the CPU, which is the default, or on GPUs. Stages take the
/// GPUs in turn, and share them if there are fewer GPUs than stages.
class Devices {
 public:
  Devices() = default;
  /// If they mix the CPU and GPUs, which round differently, the weights depend on the cuts.
  explicit Devices(std::vector<Device> list) : list_(std::move(list)) {}
  Devices(std::initializer_list<Device> list) : Devices(std::vector(list)) {}

  /// Every GPU of each machine that has stages.
  static Devices all_gpus();
  /// A GPU for each node, as far as its machine has them, and the CPU for the other nodes.
  static Devices automatic();
  /// From "cpu", "cuda" for all GPUs, "auto", or a list such as "cuda:0,cuda:1" or "cuda:0,cpu".
  static Devices parse(std::string_view text);

  /// Whether any stage may be on a GPU, and whether others may then be on the CPU.
  bool is_cuda() const;
  bool is_mixed() const;
  /// Empty for all GPUs, for `automatic`, and for the default.
  const std::vector<Device>& list() const { return list_; }

  /// For `ClusterOptions::stages` on this machine: one per GPU, or 0 on the CPU. Throws an
  /// `InputError` that says why, if this machine cannot compute on one of the devices.
  int local_stages() const;

 private:
  std::vector<Device> list_;
  bool all_gpus_ = false;
  bool is_automatic_ = false;
};

}  // namespace troupe
