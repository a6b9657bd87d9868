// The order of transfers between GPUs, played through with sends that wait for their receives.

#include <set>

#include "models.hpp"
#include "protocol/transfer_order.hpp"
#include "schedules/builder.hpp"

namespace troupe::test {
namespace {

using pipeline::Transfer;

/// One layer per partition, with a skip over all of them and one over a single layer.
struct Rendezvous {
  Rendezvous(Schedule planned, int gpus) : schedule(std::move(planned)), wiring(model()) {
    job.placement = schedule.placement;
    job.balance.assign(job.placement.size(), 1);
    for (size_t stage = 0; stage < schedule.actions.size(); ++stage) {
      job.mesh.workers.push_back({.node = stage + 1});
      job.mesh.devices.push_back({Device::Kind::cuda});
      job.mesh.gpus.push_back(std::to_string(stage % gpus));
      job.mesh.link_domains.emplace_back("one host");
    }
    const auto all = pipeline::pass_transfers(job, wiring, {.with_loss = true}, schedule);
    for (int stage = 0; stage < std::ssize(job.mesh.devices); ++stage) {
      lists.push_back(pipeline::transfers_of(stage, all));
    }
  }

  Model model() const {
    Net net = Net::mlp(std::vector<int64_t>(schedule.placement.size() + 1, 1));
    net.units.front().stashes = net.units.back().pops = {"long"};
    if (net.units.size() > 4) net.units[1].stashes = net.units[3].pops = {"short"};
    return make_net(net);
  }

  /// Takes what `action` needs from `arrived` if all is there, and notes what it gives.
  bool perform(const Action& action) {
    if (action.kind == Action::Kind::weight_gradient) return true;
    const bool forward = action.kind == Action::Kind::forward;
    std::vector<Transfer> given;
    for (const auto& [id, wire] : wiring.wires(true)) {
      const int from = job.partition_of(forward ? wire.from : wire.to);
      const int to = job.partition_of(forward ? wire.to : wire.from);
      if (from == to || from < 0 || to < 0) continue;
      const Transfer transfer{forward ? Transfer::Kind::activations : Transfer::Kind::gradients,
                              0,
                              id,
                              action.microbatch,
                              job.placement[from],
                              job.placement[to]};
      if (to == action.partition && !arrived.contains(transfer)) return false;
      if (from == action.partition) given.push_back(transfer);
    }
    for (const Transfer& t : given)
      (job.mesh.links_gpus(t.from, t.to) ? computed : arrived).insert(t);
    return true;
  }

  bool finishes() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (std::vector<Action>& actions : schedule.actions) {
        for (; !actions.empty() && perform(actions.front()); moved = true) {
          actions.erase(actions.begin());
        }
      }
      for (const std::vector<Transfer>& list : lists) {
        if (list.empty()) continue;
        const Transfer next = list.front();
        const auto is_at = [&](int end) {
          return !lists[end].empty() && lists[end].front() == next;
        };
        if (!computed.contains(next) || !is_at(next.from) || !is_at(next.to)) continue;
        for (const int end : {next.from, next.to}) lists[end].erase(lists[end].begin());
        arrived.insert(next);
        moved = true;
      }
    }
    const auto is_empty = [](const auto& list) { return list.empty(); };
    return std::ranges::all_of(schedule.actions, is_empty) && std::ranges::all_of(lists, is_empty);
  }

  Schedule schedule;
  pipeline::Wiring wiring;
  pipeline::Job job;
  std::vector<std::vector<Transfer>> lists;
  std::set<Transfer> computed, arrived;
};

TEST(Transfers, NoScheduleDeadlocksWithoutBuffering) {
  for (const auto& [name, scheduler] : schedules::all()) {
    for (int stages = 2; stages <= 5; ++stages) {
      for (const int microbatches : {1, 2, 3, 7}) {
        const Schedule training = scheduler(stages, microbatches);
        for (const Schedule& schedule :
             {training, schedules::forward_only(training.placement, stages, microbatches),
              schedules::backward_only(training.placement, stages, microbatches)}) {
          for (const int gpus : {2, stages}) {
            EXPECT_TRUE(Rendezvous(schedule, gpus).finishes())
                << name << ": " << stages << " stages on " << gpus << ", " << microbatches;
          }
        }
      }
    }
  }
}

TEST(Transfers, TwoStagesThatBothSendFirstDoDeadlock) {
  Rendezvous crossing(schedules::one_f_one_b(2, 4), 2);
  const auto first_send = std::ranges::find(crossing.lists[1], 1, &Transfer::from);
  std::iter_swap(first_send, first_send - 1);  // It now comes before a receive.
  EXPECT_FALSE(crossing.finishes());
}

}  // namespace
}  // namespace troupe::test
