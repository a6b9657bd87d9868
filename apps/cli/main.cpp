#include "commands.hpp"
#include "troupe/lm/gpt2.hpp"

int main(int argc, char** argv) {
  using namespace troupe;  // NOLINT(google-build-using-namespace)
  lm::register_models();

  Program program("Trains neural networks in pipeline stages across processes and machines");
  cli::TrainFlags flags;
  Command train = program.command("train", "Train a GPT-2");
  flags.add_to(train);
  train.action([&] { cli::train(flags); });

  Command plan = program.command("plan", "Draw the cuts and the timeline that train would use");
  flags.add_to(plan);
  plan.action([&] { cli::plan(flags); });

  return program.run(argc, argv);
}
