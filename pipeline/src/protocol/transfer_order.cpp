#include "protocol/transfer_order.hpp"

#include <algorithm>

#include "troupe/pipeline/simulate.hpp"

namespace troupe::pipeline {

std::vector<Transfer> pass_transfers(const Job& job, const Wiring& wiring, const Pass& pass,
                                     const Schedule& schedule) {
  if (!job.mesh.uses_gpus()) return {};
  std::multimap<int, Transfer> forward;  // By the partition that sends.
  std::multimap<int, Transfer> backward;
  for (const auto& [id, wire] : wiring.wires(pass.with_loss)) {
    const int from = job.stage_of(wire.from);
    const int to = job.stage_of(wire.to);
    if (!job.mesh.links_gpus(from, to)) continue;
    forward.insert(
        {job.partition_of(wire.from), {Transfer::Kind::activations, pass.id, id, 0, from, to}});
    backward.insert(
        {job.partition_of(wire.to), {Transfer::Kind::gradients, pass.id, id, 0, to, from}});
  }

  // Every action takes some time, so it ends after all that it depends on.
  std::vector<Timeline::Span> spans;
  for (const auto& stage : simulate(schedule, std::vector<Cost>(job.placement.size())).stages) {
    spans.insert(spans.end(), stage.spans.begin(), stage.spans.end());
  }
  std::ranges::sort(spans, {}, &Timeline::Span::end);

  std::vector<Transfer> order;
  for (const auto& [action, begin, end] : spans) {
    if (action.kind == Action::Kind::weight_gradient) continue;
    const auto& senders = action.kind == Action::Kind::forward ? forward : backward;
    for (auto [entry, last] = senders.equal_range(action.partition); entry != last; ++entry) {
      order.emplace_back(entry->second).part = action.microbatch;
    }
  }
  return order;
}

std::vector<Transfer> tie_transfers(const Job& job) {
  std::vector<Transfer> order;
  for (int tensor = 0; tensor < std::ssize(job.inventory); ++tensor) {
    const TensorInfo& info = job.inventory[tensor];
    for (int use = 0; info.trained && use < std::ssize(info.uses); ++use) {
      const int from = job.stage_of(info.uses[use].layer);
      for (const int to : job.stages_of(info)) {
        if (!job.mesh.links_gpus(from, to)) continue;
        order.push_back({Transfer::Kind::tied_gradient, 0, tensor, use, from, to});
      }
    }
  }
  return order;
}

std::vector<Transfer> transfers_of(int stage, std::vector<Transfer> all) {
  std::erase_if(all, [stage](const Transfer& t) { return t.from != stage && t.to != stage; });
  return all;
}

}  // namespace troupe::pipeline
