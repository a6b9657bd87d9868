#include "transfer/tensor_message.hpp"

namespace troupe::pipeline {

Tensors tensors_in(const TensorMessage& message) {
  if (const auto* values = std::get_if<Activations>(&message)) return values->batch.unpack();
  if (const auto* gradients = std::get_if<Gradients>(&message)) return gradients->tensors;
  return {std::get<TiedGradient>(message).term.gradient};
}

TensorMessage with_tensors(TensorMessage message, const Tensors& tensors) {
  if (auto* values = std::get_if<Activations>(&message)) {
    values->batch = values->batch.repack(tensors);
  } else if (auto* gradients = std::get_if<Gradients>(&message)) {
    gradients->tensors = tensors;
  } else {
    std::get<TiedGradient>(message).term.gradient = tensors.at(0);
  }
  return message;
}

uint64_t epoch_of(const TensorMessage& message) {
  if (const auto* values = std::get_if<Activations>(&message)) return values->pass.epoch;
  if (const auto* gradients = std::get_if<Gradients>(&message)) return gradients->pass.epoch;
  return std::get<TiedGradient>(message).epoch;
}

Transfer transfer_of(const TensorMessage& message, int from, int to) {
  using enum Transfer::Kind;
  if (const auto* m = std::get_if<Activations>(&message)) {
    return {activations, m->pass.id, m->wire, m->microbatch, from, to};
  }
  if (const auto* m = std::get_if<Gradients>(&message)) {
    return {gradients, m->pass.id, m->wire, m->microbatch, from, to};
  }
  const TiedTerm& term = std::get<TiedGradient>(message).term;
  return {tied_gradient, 0, term.tensor, term.use, from, to};
}

void deliver(Exchange& exchange, const Address& to, TensorMessage message, const Ready& ready) {
  std::visit(
      [&](auto& content) {
        content.ready = ready;
        exchange.send(to, std::move(content));
      },
      message);
}

}  // namespace troupe::pipeline
