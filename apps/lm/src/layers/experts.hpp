#pragma once

// A mixture of experts, and the loss that keeps its routers from favouring a few.
//
// That loss is a product of two means over all the routers of a model, which may be on any stages.
// So their *tally* travels beside the activations as a skip. The embedding starts it, each mixture
// adds to it, and the head turns it into the loss. It is [2, experts]: how many tokens each expert
// got, and the sum of its probabilities. Outside training it stays undefined.

#include "layers/activation.hpp"
#include "layers/decoder.hpp"

namespace troupe::lm {

inline constexpr auto router_tally = "router tally";

/// The load-balancing loss of the Switch Transformer, from the tally of `rows` routed tokens.
Tensor load_balancing_loss(const Tensor& tally, int64_t rows);

/// In place of an `MlpLayer`. Each expert computes only the tokens that chose it.
class ExpertsLayer final : public DecoderLayer {
 public:
  ExpertsLayer(const ModelConfig& config, Conventions conventions, const BlockSpec& block,
               bool keeps_tally)
      : DecoderLayer(config, conventions),
        spec_(block.mlp),
        routing_(spec_.routing.value_or(Routing())),
        dropout_(block.dropout),
        keeps_tally_(keeps_tally) {}

 protected:
  Tensor apply(const Tensor& x, const Layout& layout) override;

 private:
  void add_to_tally(const Tensor& probabilities, const Groups& experts);

  MlpSpec spec_;
  Routing routing_;
  double dropout_;
  bool keeps_tally_;
  nn::Layer& norm_before_ = add_norm(spec_.norm_before, config.width);
  Projection& router_ = add_projection(routing_.router);
  std::vector<Projection*> inputs_ = add_projections(spec_.inputs);
  Projection& output_ = add_projection(spec_.output);
  nn::Layer& norm_after_ = add_norm(spec_.norm_after, config.width);
  Activation activate_ = find_activation(config.activation);
};

}  // namespace troupe::lm
