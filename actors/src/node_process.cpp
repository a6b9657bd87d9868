#include "node_process.hpp"

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

namespace troupe {
namespace {

using namespace std::chrono_literals;

constexpr auto startup_deadline = 60s;

std::vector<char*> pointers(std::vector<std::string>& strings) {
  std::vector<char*> list;
  list.reserve(strings.size() + 1);
  for (std::string& text : strings) list.push_back(text.data());
  list.push_back(nullptr);
  return list;
}

/// Returns the child's id, or -1.
pid_t launch(const NodeOptions& options, int ready_fd) {
  std::vector<std::string> arguments{
      program_invocation_name,
      "node",
      "--listen=127.0.0.1:0",
      fmt::format("--transport={}", options.shared_memory ? "auto" : "tcp"),
      fmt::format("--threads={}", options.threads),
      fmt::format("--patience={}", std::chrono::duration<double>(options.patience).count())};
  if (!options.credentials.empty()) {
    arguments.push_back("--credentials=" + options.credentials.string());
  }
  std::vector<std::string> variables{fmt::format("{}={}", NodeProcess::ready_variable, ready_fd)};
  for (char** variable = environ; *variable != nullptr; ++variable)
    variables.emplace_back(*variable);
  const std::vector<char*> argv = pointers(arguments);
  const std::vector<char*> envp = pointers(variables);

  const pid_t driver = ::getpid();
  const pid_t child = ::fork();
  if (child != 0) return child;
  // Other threads may have held locks at the fork, so only system calls are safe from here on.
  // Ctrl-C reaches the whole process group, and is the driver's to act on.
  if (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == driver &&
      std::signal(SIGINT, SIG_IGN) != SIG_ERR && ::fcntl(ready_fd, F_SETFD, 0) == 0) {
    ::execve("/proc/self/exe", argv.data(), envp.data());
  }
  ::_exit(127);
}

/// Leaves the child unreaped, so that its id cannot pass to another process while we may kill it.
std::string await_end(pid_t child) {
  siginfo_t end{};
  while (::waitid(P_PID, child, &end, WEXITED | WNOWAIT) != 0) {
    if (errno != EINTR) return "it ended";
  }
  if (end.si_code == CLD_EXITED) return fmt::format("it exited with status {}", end.si_status);
  return fmt::format("it was killed by signal {} ({})", end.si_status, ::strsignal(end.si_status));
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

  // The kernel's kill comes when the thread that forked ends, so that thread lasts as long as the
  // child does.
  std::promise<pid_t> started;
  std::future<pid_t> pid = started.get_future();
  std::promise<std::string> ended;
  fate_ = ended.get_future().share();
  parent_ = std::thread([&, started = std::move(started), ended = std::move(ended)]() mutable {
    const pid_t child = launch(options, write_end.get());
    const int error = errno;
    started.set_value(child);
    ended.set_value(child < 0 ? system_message(error) : await_end(child));
  });
  pid_ = pid.get();
  if (pid_ < 0) {
    parent_.join();
    throw Error("cannot start a node: {}", fate_.get());
  }
}

NodeProcess::~NodeProcess() {
  ::kill(pid_, SIGKILL);
  parent_.join();
  ::waitpid(pid_, nullptr, 0);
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
    throw NodeError("the local node (process {}) did not start: {}", pid_,
                    cause.empty() ? "it never began to listen" : cause);
  }
  return HostPort::parse(text.data());
}

std::string NodeProcess::fate() const {
  return fate_.wait_for(200ms) == std::future_status::ready ? fate_.get() : "";
}

void announce(const HostPort& address) {
  const char* variable = std::getenv(NodeProcess::ready_variable);
  if (variable == nullptr) {
    fmt::print("listening on {}\n", address);
    std::fflush(stdout);
    return;
  }
  ::prctl(PR_SET_NAME, program_invocation_short_name);  // Or else `ps` would call it "exe".
  const Descriptor ready(std::stoi(variable));
  const std::string text = to_string(address);
  if (::write(ready.get(), text.data(), text.size()) < 0) {
    throw Error("cannot tell the driver where this node listens: {}", system_message(errno));
  }
}

}  // namespace troupe
