#include "history.hpp"

namespace troupe::simulator {
namespace {

Setup random_setup(Dice& dice, int faults) {
  Setup setup;
  setup.nodes = dice.one_in(40) ? dice.between(9, 64) : dice.between(1, 8);
  setup.replicas = dice.one_in(3) ? dice.between(2, 3) : 1;
  setup.is_local = dice.one_in(6) && setup.nodes % setup.replicas == 0;
  if (setup.replicas == 1 && !setup.is_local) setup.needed = dice.between(1, (setup.nodes + 1) / 2);
  setup.loop = static_cast<Setup::Loop>(dice.below(3));
  setup.steps = dice.between(4, 16);
  if (dice.one_in(3)) setup.load_at = dice.below(static_cast<int>(setup.steps));
  setup.has_folder = !dice.one_in(4);
  setup.checkpoint_every = dice.below(5);
  if (setup.has_folder && dice.one_in(4)) setup.recovery.replay_bytes = dice.between(100, 1000);
  // One fault may be met twice, by its start and by a move. A driver that blames the wrong nodes
  // needs more.
  setup.recovery.attempts = dice.one_in(15) ? 0 : 2 * faults + 1;
  setup.pass_seconds = dice.spread(0.01, 20);
  setup.latency = dice.spread(1e-4, 0.02);
  setup.disk_seconds = dice.spread(1e-4, 0.1);
  setup.has_source = dice.one_in(2);
  if (!setup.is_local && dice.one_in(3))
    setup.unlisted = dice.below(setup.nodes - setup.needed + 1);
  if (setup.nodes <= 8) setup.layers_per_node = dice.between(1, 3);
  setup.sharers = dice.one_in(2) ? 0 : dice.below(2 * setup.nodes);
  if (dice.one_in(6)) setup.recovery.backup_bytes = 0;
  return setup;
}

/// Strikes a simulation with one fault after another, each after a random number of events, or on
/// the driver's next visit to a random state.
class Adversary {
 public:
  Adversary(Simulation& simulation, int faults, Coverage& coverage)
      : sim_(&simulation), dice_(&simulation.world.dice), coverage_(&coverage), left_(faults) {
    const Setup& setup = sim_->setup;
    while (std::ssize(sim_->dependable) > setup.needed) sim_->dependable.erase(any_node());
    aim();
  }

  void observe(Driver::State state) {
    if (left_ == 0 || (--countdown_ > 0 && state != ambush_)) return;
    --left_;
    aim();
    const int kind = dice_->below(fault_kinds);
    ++coverage_->by_kind[kind];
    ++coverage_->by_state[static_cast<int>(state)];
    sim_->world.after(0, [this, kind] { strike(static_cast<Fault>(kind)); });
  }

 private:
  int any_node() { return dice_->below(sim_->setup.nodes); }
  bool is_core(int machine) const {
    return machine == sim_->driver_machine() || sim_->dependable.contains(machine);
  }

  void aim() {
    countdown_ = static_cast<int>(dice_->spread(2, 40.0 * sim_->setup.nodes + 40));
    ambush_ = static_cast<Driver::State>(dice_->below(driver_states));
    if (ambush_ == Driver::State::working || dice_->one_in(2)) ambush_ = Driver::State::failed;
  }

  /// Calls `change(1)` now, and `change(-1)` when the fault ends.
  void for_a_while(const std::function<void(int)>& change) {
    change(1);
    sim_->world.after(duration_, [change] { change(-1); });
  }

  void cut_one_way(int from, int to) {
    if (from == to || sim_->setup.is_local) return;
    if (is_lasting_ && !(is_core(from) && is_core(to))) {
      sim_->world.cut(from, to, 1);
    } else {
      for_a_while([=, this](int change) { sim_->world.cut(from, to, change); });
    }
  }

  /// Cuts the links between the first `machines` whose sides differ.
  void partition(int machines, const std::function<int(int)>& side_of) {
    std::vector<int> sides(machines);
    for (int i = 0; i < machines; ++i) sides[i] = side_of(i);
    for (int a = 0; a < machines; ++a) {
      for (int b = 0; b < machines; ++b) {
        if (sides[a] != sides[b]) cut_one_way(a, b);
      }
    }
  }

  /// Once the fault has ended, and so has the process.
  void restart_later(int machine) {
    if (sim_->setup.is_local || (is_lasting_ && !is_core(machine))) return;
    sim_->world.after(duration_, [this, machine] { restart(machine); });
  }

  void restart(int machine) {
    sim_->nodes.start(machine);
    if (sim_->nodes[machine].is_leaving)
      sim_->world.after(20, [this, machine] { restart(machine); });
  }

  void terminate(int machine) {
    if (sim_->setup.is_local) return;
    sim_->nodes.terminate(machine);
    restart_later(machine);
  }

  void unlist(int machine) {
    if (sim_->setup.is_local) return;
    sim_->set_listed(machine, false);
    if (is_lasting_ && !is_core(machine)) return;
    sim_->world.after(duration_, [this, machine] { sim_->set_listed(machine, true); });
  }

  void strike(Fault fault) {
    World& world = sim_->world;
    const int count = sim_->setup.nodes;
    const int victim = any_node();
    const int other = dice_->below(count + 1);  // May be the driver's machine.
    duration_ = dice_->spread(0.1, 150);
    is_lasting_ = dice_->one_in(3);
    switch (fault) {
      case Fault::kill:
        sim_->nodes.kill(victim, dice_->one_in(3));
        restart_later(victim);
        break;
      case Fault::freeze:
        for_a_while([&world, other](int change) { world.freeze(other, change); });
        break;
      case Fault::cut_link:
        cut_one_way(victim, other);
        [[fallthrough]];
      case Fault::cut_one_way:
        cut_one_way(other, victim);
        break;
      case Fault::cut_from_peers:
        partition(count, [&](int i) { return i == victim ? 1 : 0; });
        break;
      case Fault::cut_groups:
        partition(count + dice_->below(2),
                  [&, groups = dice_->between(2, 3)](int) { return dice_->below(groups); });
        break;
      case Fault::cut_from_driver:
        cut_one_way(victim, sim_->driver_machine());
        break;
      case Fault::outage:
        is_lasting_ = false;
        partition(count + 1, std::identity());
        break;
      case Fault::slow:
        for_a_while([&world, other](int change) { world.slow(other, change); });
        break;
      case Fault::terminate:
        terminate(victim);
        break;
      case Fault::rival:
        if (sim_->setup.is_local) return;
        for_a_while([this, victim](int change) { sim_->nodes[victim].rivals += change; });
        break;
      case Fault::layer_throws:
        sim_->nodes[victim].will_throw = true;
        break;
      case Fault::fill_disk:
        for_a_while([this](int change) { sim_->disk.fillers += change; });
        break;
      case Fault::stall_disk:
        for_a_while([this](int change) { sim_->disk_seconds *= std::pow(32, change); });
        break;
      case Fault::damage:
        sim_->damage_checkpoint();
        break;
      case Fault::kill_driver:
        sim_->kill_driver(dice_->one_in(3));
        break;
      case Fault::join:
        sim_->set_listed(victim, true);
        break;
      case Fault::unlist:
        unlist(victim);
        break;
      case Fault::throttle:
        for_a_while(
            [this, victim](int change) { sim_->nodes[victim].slowness *= std::pow(4, change); });
        break;
      case Fault::damage_cache:
        sim_->nodes.stores.damage_cache(victim);
        break;
      case Fault::preempt:
        for (int machine = 0; machine < count; ++machine) terminate(machine);
        [[fallthrough]];
      case Fault::signal:
        sim_->signal_driver();
        break;
    }
  }

  Simulation* sim_;
  Dice* dice_;
  Coverage* coverage_;
  int left_;
  int countdown_ = 0;
  Driver::State ambush_{};
  double duration_ = 0;
  bool is_lasting_ = false;
};

}  // namespace

int64_t run_history(uint64_t seed, Coverage& coverage) {
  Dice dice(~seed);
  const int faults = dice.between(1, 10);
  Simulation simulation(seed, random_setup(dice, faults));
  coverage.most_nodes = std::max(coverage.most_nodes, simulation.setup.nodes);
  Adversary adversary(simulation, faults, coverage);
  simulation.on_event = [&](Driver::State state) { adversary.observe(state); };
  try {
    simulation.run();
  } catch (const std::exception& error) {
    throw Violation("at {:.3f} s, {}{}", simulation.world.now(), error.what(), simulation.story());
  }
  coverage.attachments += simulation.log.attachments;
  for (const auto& [time, event] : simulation.log.events) {
    coverage.moves += event.kind == PipeEvent::Kind::move ? 1 : 0;
  }
  return simulation.log.digest;
}

}  // namespace troupe::simulator
