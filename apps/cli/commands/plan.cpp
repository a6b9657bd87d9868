#include <algorithm>

#include "commands/commands.hpp"
#include "console/progress.hpp"
#include "inputs/memory_check.hpp"
#include "inputs/memory_estimate.hpp"
#include "inputs/recipe.hpp"
#include "run/checkpoints.hpp"

namespace troupe::cli {
namespace {

/// As "embedding .. mlp 1, attention 3 .. head".
std::string layers_on(int stage, const Plan& plan, const Model& model) {
  std::string text;
  auto first = model.layers.begin();
  for (size_t partition = 0; partition < plan.balance.size(); first += plan.balance[partition++]) {
    if (plan.placement[partition] != stage) continue;
    text += (text.empty() ? "" : ", ") + first->name;
    if (plan.balance[partition] > 1) text += " .. " + first[plan.balance[partition] - 1].name;
  }
  return text;
}

}  // namespace

// The cuts are those that `train` would choose. The times for them come from timing the layers
// on this machine's CPU.
void plan(const TrainFlags& given) {
  const TrainFlags flags = completed(given);
  Recipe recipe(flags);
  const Model model = lm::make_model(recipe.model.config);
  const PipeOptions& options = recipe.pipe;
  std::vector<Capacity> stages(recipe.cluster.stages);
  Plan chosen = recipe.plan;
  if (!shares_this_machine(recipe)) {
    Cluster cluster(recipe.cluster);
    stages = recipe.survey(cluster);
    recipe.fit_memory(flags, stages);
    chosen = make_plan(options.costs, stages, recipe.plan_options());
  }
  for (const std::string& line : recipe.description()) say(printable(line));
  const MemoryEstimate memory = MemoryEstimator(recipe).estimate(chosen, options.recompute);
  const std::vector<Cost> costs = flags.balance == "time" ? options.costs : recipe.timed_costs();
  const Timeline timeline = make_plan(costs, stages,
                                      {recipe.plan_options().microbatches, chosen.schedule,
                                       chosen.balance, options.recompute})
                                .timeline;

  fmt::print("schedule {}, {}: about {:.3g} s and {:.0f} tokens/s\n\n", chosen.schedule_name,
             count_of(options.microbatches, "microbatch", "microbatches"), timeline.duration,
             static_cast<double>(recipe.usual_work().tokens) / timeline.duration);
  if (flags.devices.is_cuda() || options.precision != Precision::fp32) {
    say("the times are those of this machine's CPU, and the times and memory are for fp32");
  }
  fmt::print("stage   idle     memory  layers\n");
  for (int index = 0; const Timeline::Stage& stage : timeline.stages) {
    fmt::print("{:>5}  {:>4.0f}%  {:>5} MiB  {}\n", index,
               100 * std::max(0.0, 1 - stage.busy / timeline.duration),
               (memory.stages.at(index) >> 20) + 1, layers_on(index, chosen, model));
    ++index;
  }
  fmt::print("driver        {:>5} MiB\n", (memory.driver >> 20) + 1);
  fmt::print("\n{}\nF forward, B backward, I input gradient, W weight gradient, U update, . idle\n",
             draw(timeline));
}

}  // namespace troupe::cli
