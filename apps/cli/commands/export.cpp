#include <map>

#include "commands/commands.hpp"
#include "console/progress.hpp"
#include "inputs/inputs.hpp"
#include "troupe/lm/gguf.hpp"

namespace troupe::cli {
namespace {

struct ExportFlags {
  std::string model;
  std::filesystem::path gguf;
  DType dtype = DType::f16;
  bool overwrite = false;
};

DType parse_gguf_type(const std::string& text) {
  const std::map<std::string, DType> types{
      {"f16", DType::f16}, {"q8_0", DType::q8}, {"bf16", DType::bf16}, {"f32", DType::f32}};
  if (const auto found = types.find(text); found != types.end()) return found->second;
  throw InputError("'{}' is not f16, q8_0, bf16 or f32", printable(text));
}

void export_model(const ExportFlags& flags) {
  require_flag(!flags.model.empty(), "export", "--model");
  require_flag(!flags.gguf.empty(), "export", "--gguf");
  const std::string name = printable(flags.gguf.string());
  if (is_directory(flags.gguf))
    throw InputError("{} is a folder; name a file, as model.gguf", name);
  if (exists(flags.gguf) && !flags.overwrite)
    throw InputError("{} exists; pass --overwrite to replace it", name);
  expect_writable(flags.gguf);
  for (const std::string& note :
       lm::export_gguf(open_model(flags.model), flags.gguf, flags.dtype)) {
    say("note: " + note);
  }
  say(fmt::format("saved the model in {}", name));
}

}  // namespace

void add_export(Program& program) {
  const auto flags = std::make_shared<ExportFlags>();
  Command command = program.command("export", "Write a model as one GGUF file, for llama.cpp");
  add_model_option(command, flags->model);
  command.option("--gguf", flags->gguf, "The file to write");
  command.option("--type", "TYPE", "Of the matrices: f16 (the default), q8_0, bf16 or f32",
                 [flags](const std::string& text) { flags->dtype = parse_gguf_type(text); });
  command.flag("--overwrite", flags->overwrite, "Replace that file if it exists");
  command.example("--model my-adapter --gguf my-model.gguf --type q8_0");
  command.action([flags] { export_model(*flags); });
}

}  // namespace troupe::cli
