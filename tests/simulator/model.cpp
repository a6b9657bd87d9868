#include "model.hpp"

#include <map>

#include "troupe/tensor/nn.hpp"

namespace troupe::simulator {

const pipeline::PipeSpec& spec_of(int layers, int microbatches) {
  static std::map<std::pair<int, int>, pipeline::PipeSpec> specs;
  if (const auto known = specs.find({layers, microbatches}); known != specs.end()) {
    return known->second;
  }
  Model model;
  for (int i = 0; i < layers; ++i) model.add<nn::Linear>(fmt::format("l{}", i), 1, 1);
  const PipeOptions options{.microbatches = microbatches,
                            .frozen = {"*.bias"},
                            .schedule = schedules::one_f_one_b,
                            .costs = std::vector(layers, Cost{.state_bytes = 1 << 20})};
  return specs.try_emplace({layers, microbatches}, ModelSpec{"hashes"}, model, options, 1)
      .first->second;
}

}  // namespace troupe::simulator
