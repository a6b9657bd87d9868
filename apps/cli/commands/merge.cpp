#include "commands/commands.hpp"
#include "console/progress.hpp"
#include "inputs/inputs.hpp"
#include "run/run_folder.hpp"
#include "run/save_flags.hpp"

namespace troupe::cli {
namespace {

struct MergeFlags {
  std::string model;
  std::filesystem::path out;
  bool overwrite = false;
  SaveFlags saving;
};

void merge(const MergeFlags& flags) {
  require_flag(!flags.model.empty(), "merge", "--model");
  require_flag(!flags.out.empty(), "merge", "--out");
  const lm::ModelFolder adapted = open_model(flags.model);
  if (adapted.config.lora.rank == 0) {
    throw InputError("{} is no adapter: it has no adapter_config.json", flags.model);
  }
  if (std::error_code ignored; equivalent(flags.out, adapted.location, ignored)) {
    throw InputError("{} holds the adapter, which must stay; choose another --out",
                     flags.out.string());
  }
  if (holds_run(flags.out)) {
    throw InputError("{} holds a training run; choose another --out", flags.out.string());
  }
  prepare_output(flags.out, flags.overwrite, adapted);
  lm::ModelFolder::remove_drafts(flags.out);
  const lm::ModelFolder model = adapted.merged();
  lm::save_model(model, flags.out, model.weights, flags.saving.options());
  say(fmt::format("saved the model in {}", printable(flags.out.string())));
}

}  // namespace

void add_merge(Program& program) {
  const auto flags = std::make_shared<MergeFlags>();
  Command command = program.command("merge", "Add a LoRA adapter into its base, as a whole model");
  add_model_option(command, flags->model);
  command.option("--out", flags->out, "The folder for the merged model");
  command.flag("--overwrite", flags->overwrite, "Replace an earlier model in --out");
  flags->saving.add_to(command);
  command.example("--model my-adapter --out my-model");
  command.action([flags] { merge(*flags); });
}

}  // namespace troupe::cli
