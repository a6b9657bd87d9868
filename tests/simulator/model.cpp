#include "model.hpp"

#include <map>

#include "troupe/tensor/nn.hpp"

namespace troupe::simulator {

const pipeline::PipeSpec& spec_of(int layers, int microbatches, bool has_source) {
  static std::map<std::tuple<int, int, bool>, pipeline::PipeSpec> specs;
  const std::tuple key(layers, microbatches, has_source);
  if (const auto known = specs.find(key); known != specs.end()) return known->second;
  Model model;
  for (int i = 0; i < layers; ++i) model.add<nn::Linear>(fmt::format("l{}", i), 1, 1);
  const PipeOptions options{.microbatches = microbatches,
                            .frozen = {"*.bias"},
                            .schedule = schedules::one_f_one_b,
                            .costs = std::vector(layers, Cost{.state_bytes = 1 << 20})};
  pipeline::PipeSpec& spec =
      specs.try_emplace(key, ModelSpec{"hashes"}, model, options, 1).first->second;
  for (pipeline::TensorInfo& info : spec.job.inventory) {
    info.given = has_source && is_frozen(info);
    info.shape = {1 << 16};  // What the driver reckons with. Only one number is ever sent.
  }
  return spec;
}

}  // namespace troupe::simulator
