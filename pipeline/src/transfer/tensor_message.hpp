#pragma once

// The three messages that carry tensors from stage to stage, treated alike.

#include "protocol/messages.hpp"

namespace troupe::pipeline {

Tensors tensors_in(const Cargo& cargo);
/// `cargo` with others in their places.
Cargo with_tensors(Cargo cargo, const Tensors& tensors);

uint64_t epoch_of(const Cargo& cargo);
Transfer transfer_of(const Cargo& cargo, int from, int to);

/// `ready` is for a receiver in this process whose tensors a GPU may still be writing.
void deliver(Exchange& exchange, const Address& to, Cargo cargo, const Ready& ready = {});

}  // namespace troupe::pipeline
