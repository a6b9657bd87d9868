#include "cluster/node_process.hpp"

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

namespace troupe {
namespace {

constexpr std::chrono::seconds startup_deadline(60);

std::vector<std::string> node_arguments(const NodeOptions& options) {
  std::vector<std::string> arguments{
      "node", "--listen=127.0.0.1:0",
      fmt::format("--transport={}", options.shared_memory ? "auto" : "tcp"),
      fmt::format("--patience={}", std::chrono::duration<double>(options.patience).count())};
  if (options.threads > 0) arguments.push_back(fmt::format("--threads={}", options.threads));
  if (!options.credentials.empty()) {
    arguments.push_back("--credentials=" + options.credentials.string());
  }
  return arguments;
}

}  // namespace

NodeProcess::NodeProcess(const NodeOptions& options) {
  if (std::getenv(ready_variable) != nullptr) {
    throw Error(
        "this process was started as a node, but acts as a driver; have main call "
        "troupe::run before it makes a Cluster");
  }
  std::array<int, 2> pipe{};
  if (::pipe2(pipe.data(), O_CLOEXEC) != 0) {
    throw Error("cannot start a node: {}", system_message(errno));
  }
  ready_ = Descriptor(pipe[0]);
  const Descriptor write_end(pipe[1]);
  process_.emplace(node_arguments(options),
                   std::vector{fmt::format("{}={}", ready_variable, write_end.get())},
                   write_end.get());
}

HostPort NodeProcess::await_address() const {
  pollfd wanted{.fd = ready_.get(), .events = POLLIN};
  std::array<char, 256> text{};
  int ready = 0;
  do {
    ready = ::poll(&wanted, 1, std::chrono::milliseconds(startup_deadline).count());
  } while (ready < 0 && errno == EINTR);
  if (ready != 1 || ::read(ready_.get(), text.data(), text.size() - 1) <= 0) {
    const std::string cause = fate();
    throw NodeError("the local node (process {}) did not start: {}", pid(),
                    cause.empty() ? "it never began to listen" : cause);
  }
  return HostPort::parse(text.data());
}

void announce(const HostPort& address) {
  const char* variable = std::getenv(NodeProcess::ready_variable);
  if (variable == nullptr) {
    fmt::print("listening on {}\n", address);
    std::fflush(stdout);
    return;
  }
  take_program_name();
  // A scheduler sends these to every process of a job, and the driver needs its nodes to
  // checkpoint.
  for (const int signal : {SIGTERM, SIGHUP, SIGUSR1}) std::signal(signal, SIG_IGN);
  const Descriptor ready(std::stoi(variable));
  const std::string text = to_string(address);
  if (::write(ready.get(), text.data(), text.size()) < 0) {
    throw Error("cannot tell the driver where this node listens: {}", system_message(errno));
  }
}

}  // namespace troupe
