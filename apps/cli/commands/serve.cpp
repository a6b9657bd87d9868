#include "commands/commands.hpp"
#include "console/progress.hpp"
#include "inputs/inputs.hpp"
#include "server/http_server.hpp"

namespace troupe::cli {
namespace {

struct ServeFlags : GenerationFlags {
  AccessFlags access;
  int64_t queue = 64;
  std::string name;
};

/// Clients need not learn where the model's folder is.
std::string served_name(const ServeFlags& flags) {
  if (!flags.name.empty()) return printable(flags.name);
  std::error_code is_no_folder;
  const std::filesystem::path folder = std::filesystem::canonical(flags.model, is_no_folder);
  return printable(is_no_folder ? flags.model : folder.filename().string());
}

void serve_model(const ServeFlags& flags) {
  // Connections beyond the places, to say that the queue is full and to answer the other routes.
  constexpr int64_t spare_connections = 32;
  require_flag(!flags.model.empty(), "serve", "--model");
  HttpServer server(flags.access);
  const TextModel model(flags);
  model.note_template(flags);
  RunningModel running(flags, model);
  const int64_t places = flags.generator.sequences + flags.queue;
  const int64_t context = running.generator.context();
  lm::GenerationService service(running.cluster.node(), running.generator, places);

  const std::string name = served_name(flags);
  const auto complete = [&](Endpoint endpoint, const std::string& body) {
    return std::make_shared<Completion>(Call::parse(endpoint, body, model, flags.sampling, context),
                                        service, model.format.tokenizer, name);
  };
  say(fmt::format("serving {} at {}, with a context of {} tokens", name, server.url(), context));
  server.run({name, complete, [&] { return service.unfinished(); }}, places + spare_connections,
             service.failure());
}

}  // namespace

void add_serve(Program& program) {
  const auto flags = std::make_shared<ServeFlags>();
  Command command = program.command("serve", "Answer OpenAI's chat and completion calls over HTTP");
  flags->access.add_to(command);
  command.option("--name", "NAME", "What /v1/models calls the model (default: its folder's name)",
                 [flags](const std::string& text) { flags->name = text; });
  flags->add_sequences_to(command);
  command.option("--queue", flags->queue, {0, 1024},
                 "How many more may wait, before calls get 429");
  flags->add_to(command, "a full context");
  command.example("--model my-model --listen 127.0.0.1:8000");
  command.action([flags] { serve_model(*flags); });
}

}  // namespace troupe::cli
