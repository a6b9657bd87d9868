#include "troupe/cli/commands.hpp"

#include "commands/commands.hpp"
#include "troupe/lm/models.hpp"

namespace troupe::cli {

void add_commands(Program& program) {
  lm::register_models();
  const auto flags = std::make_shared<TrainFlags>();
  const auto saving = std::make_shared<SaveFlags>();
  Command train_command = program.command("train", "Train or fine-tune a language model");
  flags->add_to(train_command);
  saving->add_to(train_command);
  train_command.example("--model distilbert/distilgpt2 --data book.txt --stages 2 --out my-model");
  train_command.example("--config run.toml --lr 3e-4");
  train_command.example("--config my-model/settings.toml --out my-model --resume");
  train_command.action([flags, saving, train_command] {
    flags->settings =
        train_command.settings({"--out", "--overwrite", "--resume"});  // The folder may be moved.
    train(*flags, *saving);
  });

  Command plan_command =
      program.command("plan", "Draw the cuts and the timeline that train would use");
  flags->add_to(plan_command);
  saving->add_to(plan_command);
  plan_command.example("--model distilbert/distilgpt2 --stages 2 --batch 16");
  plan_command.action([flags] { plan(*flags); });

  add_eval(program);
  add_generate(program);
  add_chat(program);
  add_serve(program);
  add_tokenize(program);
  add_merge(program);
  add_export(program);
}

}  // namespace troupe::cli
