#include "graph/side_effects.hpp"

#include <algorithm>

#include "core/history.hpp"

namespace troupe {
namespace {

bool is_warm_up() { return Guards::current() != nullptr; }

}  // namespace

void SideEffects::begin_run() {
  if (is_warm_up()) {
    guards_ = Guards::current();
  } else {
    inspect_warm_up();
  }
}

void SideEffects::end_run() {
  Capture& capture = *Capture::current();
  has_branches_ = capture.has_branched();
  if (is_warm_up()) {
    made_ = capture.memory().made;
    return;
  }
  // A copy, since looking at a tensor adds to the set.
  const StorageSet used = capture.memory().used;
  for (const Capture::Leaf& leaf : capture.leaves()) {
    const Tensor& before = leaf.earlier_grad;
    const Tensor& after = leaf.tensor.history().grad;
    // The work would see this memory under two names, and a replay updates only one in time.
    const bool is_aliased =
        before.defined() && !before.history().is_graph_memory && used.contains(before.storage());
    const bool is_borrowed =
        leaf.is_set && after.defined() && !capture.memory().made.contains(after.storage());
    is_inexact_ |= leaf.is_met && (leaf.is_read_while_unsure || is_aliased || is_borrowed);
  }
}

void SideEffects::inspect_warm_up() {
  for (const Capture::Leaf& leaf : Capture::current()->leaves()) {
    made_.erase(leaf.tensor.storage());  // The graph itself holds these.
  }
  const auto is_kept = [](const auto& storage) { return !storage.expired(); };
  stores_tensors_ = guards_->has_assigned() || std::ranges::any_of(made_, is_kept);
  has_lost_state_ = guards_->has_overwritten_what_it_read();
  is_inexact_ = has_branches_ && guards_->flips_switches();
}

bool SideEffects::rule_out_replays() const {
  if (has_lost_state_ || (stores_tensors_ && has_branches_)) {
    throw Error(
        "compile: the function assigns to a tensor variable that {}, and the capture has "
        "overwritten that; change it in place with copy_, or return the new tensor",
        has_lost_state_ ? "it has read" : "outlives it, beside a cond or a loop");
  }
  return stores_tensors_ || is_inexact_;
}

}  // namespace troupe
