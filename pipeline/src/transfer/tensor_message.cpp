#include "transfer/tensor_message.hpp"

namespace troupe::pipeline {

Tensors tensors_in(const Cargo& cargo) {
  if (const auto* values = std::get_if<Activations>(&cargo)) return values->batch.unpack();
  if (const auto* gradients = std::get_if<Gradients>(&cargo)) return gradients->tensors;
  return {std::get<TiedGradient>(cargo).term.gradient};
}

Cargo with_tensors(Cargo cargo, const Tensors& tensors) {
  if (auto* values = std::get_if<Activations>(&cargo)) {
    values->batch = values->batch.repack(tensors);
  } else if (auto* gradients = std::get_if<Gradients>(&cargo)) {
    gradients->tensors = tensors;
  } else {
    std::get<TiedGradient>(cargo).term.gradient = tensors.at(0);
  }
  return cargo;
}

uint64_t epoch_of(const Cargo& cargo) {
  if (const auto* values = std::get_if<Activations>(&cargo)) return values->pass.epoch;
  if (const auto* gradients = std::get_if<Gradients>(&cargo)) return gradients->pass.epoch;
  return std::get<TiedGradient>(cargo).epoch;
}

Transfer transfer_of(const Cargo& cargo, int from, int to) {
  using enum Transfer::Kind;
  if (const auto* m = std::get_if<Activations>(&cargo)) {
    return {activations, m->pass.id, m->wire, m->microbatch, from, to};
  }
  if (const auto* m = std::get_if<Gradients>(&cargo)) {
    return {gradients, m->pass.id, m->wire, m->microbatch, from, to};
  }
  const TiedTerm& term = std::get<TiedGradient>(cargo).term;
  return {tied_gradient, 0, term.tensor, term.use, from, to};
}

void deliver(Exchange& exchange, const Address& to, Cargo cargo, const Ready& ready) {
  std::visit(
      [&](auto& message) {
        message.ready = ready;
        exchange.send(to, std::move(message));
      },
      cargo);
}

}  // namespace troupe::pipeline
