// The command line of a program whose processes are workers.

#include <fmt/ranges.h>

#include "troupe/actors/rpc/group.hpp"

namespace troupe::rpc {

void add_options(Command command, Options& options) {
  constexpr Range times{0.001, 1e7};
  command.option(
      "--world-size", options.world_size, {1, max_workers},
      fmt::format("How many workers there are (default: {}). Without a rank, this process "
                  "starts the others",
                  options.workers));
  command.option("--rank", options.rank, {0, max_workers - 1},
                 "Which of them this is (default: from torchrun, mpirun or srun)");
  command.option(
      "--rendezvous", "H:P", "Where rank 0 listens",
      [&options](const std::string& text) { options.rendezvous = HostPort::parse(text); });
  command.option("--name", "NAME", "This worker's name",
                 [&options](const std::string& text) { options.name = text; });
  command.option("--host", "HOST",
                 "The address to listen on (default: the one that reaches rank 0)",
                 [&options](const std::string& text) { options.host = text; });
  command.seconds("--startup", times, "How long to wait for all the workers (default: 60)",
                  [&options](Duration time) { options.startup = time; });
  command.seconds("--timeout", times, "How long a call may take (default: while its callee lives)",
                  [&options](Duration time) { options.timeout = time; });
  command.option("--join", "H:P",
                 "Join the running group whose rank 0 listens there, as a further worker",
                 [&options](const std::string& text) {
                   options.rendezvous = HostPort::parse(text);
                   options.is_extra = true;
                 });
  command.option("--restarts", options.restarts, {0, 1e9},
                 "How often to restart each worker that this process has started");
  command.option("--trace", options.trace, "Write a trace of all calls and actors, for Perfetto");
  command.node_options(options.node);
}

int run(int argc, const char* const* argv, const std::function<void()>& work, Options options) {
  Program program("");
  add_options(program.top(), options);
  program.top().example(fmt::format("--world-size {}", options.workers));
  program.top().action([&] {
    init(options);
    work();
    if (const auto losses = join(); !losses.empty()) throw NodeError("{}", fmt::join(losses, "; "));
  });
  const int status = program.run(argc, argv);
  leave();
  return status;
}

}  // namespace troupe::rpc
