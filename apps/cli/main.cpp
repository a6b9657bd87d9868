#include "commands/commands.hpp"
#include "rpc_bench.hpp"
#include "troupe/lm/models.hpp"

int main(int argc, char** argv) {
  using namespace troupe;  // NOLINT(google-build-using-namespace)
  lm::register_models();

  Program program("Trains neural networks in pipeline stages across processes and machines");
  cli::TrainFlags flags;
  cli::SaveFlags saving;
  Command train = program.command("train", "Train or fine-tune a language model");
  flags.add_to(train);
  saving.add_to(train);
  train.example("--model distilbert/distilgpt2 --data book.txt --stages 2 --out my-model");
  train.example("--config run.toml --lr 3e-4");
  train.example("--config my-model/settings.toml --out my-model --resume");
  train.action([&] {
    flags.settings =
        train.settings({"--out", "--overwrite", "--resume"});  // The folder may be moved.
    cli::train(flags, saving);
  });

  Command plan = program.command("plan", "Draw the cuts and the timeline that train would use");
  flags.add_to(plan);
  saving.add_to(plan);
  plan.example("--model distilbert/distilgpt2 --stages 2 --batch 16");
  plan.action([&] { cli::plan(flags); });

  cli::add_eval(program);
  cli::add_generate(program);
  cli::add_tokenize(program);
  cli::add_merge(program);

  bench::add_command(program);
  return program.run(argc, argv);
}
