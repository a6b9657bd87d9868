#pragma once

// The three messages that carry tensors from stage to stage, treated alike.

#include "protocol/messages.hpp"

namespace troupe::pipeline {

Tensors tensors_in(const TensorMessage& message);
/// `message` with others in their places.
TensorMessage with_tensors(TensorMessage message, const Tensors& tensors);

uint64_t epoch_of(const TensorMessage& message);
Transfer transfer_of(const TensorMessage& message, int from, int to);

/// `ready` is for a receiver in this process whose tensors a GPU may still be writing.
void deliver(Exchange& exchange, const Address& to, TensorMessage message, const Ready& ready = {});

}  // namespace troupe::pipeline
