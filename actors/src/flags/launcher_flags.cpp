// One command line under srun, mpirun or torchrun.

#include <set>

#include <fmt/ranges.h>

#include "cluster/launched_nodes.hpp"
#include "flags/spec.hpp"
#include "troupe/actors/program.hpp"

namespace troupe {
namespace {

struct LauncherFlags {
  bool is_ignored = false;
  std::optional<HostPort> rendezvous;
  std::chrono::milliseconds startup = std::chrono::seconds(60);
};

std::map<std::string, std::string> job_flags_of(const CommandSpec& command) {
  const std::set<std::string> of_the_node{"cache-dir", "cache-size", "config",  "credentials",
                                          "patience",  "rendezvous", "startup", "transport"};
  std::map<std::string, std::string> flags{{"the command", command.name}};
  for (const FlagSpec& flag : command.flags) {
    if (!of_the_node.contains(flag.key())) flags[flag.name] = fmt::format("{}", flag.values);
  }
  return flags;
}

void run_under_launcher(const LauncherFlags& flags, const CommandSpec& command,
                        ClusterOptions& options, const std::function<void()>& action) {
  const bool is_asked = !flags.is_ignored && options.nodes.empty() && options.nodes_file.empty();
  const std::optional<Launch> launch = is_asked ? find_launch(process_environment) : std::nullopt;
  if (!launch || launch->size < 2) {
    action();
    return;
  }
  const int replicas = std::max(options.replicas, 1);
  if (command.was_given("stages") && options.stages != std::max(launch->size / replicas, 1)) {
    throw InputError(
        "{} is {}, which does not give --stages {}; leave that flag out, or pass --no-launcher to "
        "make each process a job of its own",
        launch->size_variable, launch->size, options.stages);
  }
  const std::vector<HostPort> rendezvous =
      flags.rendezvous ? std::vector{*flags.rendezvous} : find_rendezvous(process_environment);
  if (rendezvous.empty()) {
    throw InputError(
        "{} is {}, and the processes need a place to meet; pass --rendezvous HOST:PORT, with the "
        "host of rank 0 and a free port, or --no-launcher to make each a job of its own",
        launch->size_variable, launch->size);
  }
  run_launched({*launch, rendezvous, flags.startup, options.node, job_flags_of(command)},
               [&](std::vector<HostPort> nodes) {
                 options.stages = 0;
                 options.nodes = std::move(nodes);
                 action();
               });
}

}  // namespace

void Command::launcher_options(ClusterOptions& options) {
  const auto flags = std::make_shared<LauncherFlags>();
  flag("--no-launcher", flags->is_ignored,
       "Under srun, mpirun or torchrun, make each process a job of its own");
  option("--rendezvous", "H:P", "Under those, where rank 0 listens (default: from the launcher)",
         [flags](const std::string& text) { flags->rendezvous = HostPort::parse(text); });
  seconds("--startup", {0.001, 1e7}, "Under those, how long to wait for all ranks (default: 60)",
          [flags](std::chrono::milliseconds time) { flags->startup = time; });
  cache_options(options.node);
  spec_->wrapper = [flags, spec = spec_, &options](const std::function<void()>& action) {
    run_under_launcher(*flags, *spec, options, action);
  };
}

}  // namespace troupe
