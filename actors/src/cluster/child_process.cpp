#include "cluster/child_process.hpp"

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "troupe/tensor/error.hpp"

namespace troupe {
namespace {

std::vector<char*> pointers(std::vector<std::string>& strings) {
  std::vector<char*> list;
  list.reserve(strings.size() + 1);
  for (std::string& text : strings) list.push_back(text.data());
  list.push_back(nullptr);
  return list;
}

/// Returns the child's id, or -1.
pid_t launch_self(const std::vector<char*>& argv, const std::vector<char*>& envp, int descriptor) {
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child != 0) return child;
  // Other threads may have held locks at the fork, so only system calls are safe from here on.
  if (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == parent &&
      std::signal(SIGINT, SIG_IGN) != SIG_ERR &&
      (descriptor < 0 || ::fcntl(descriptor, F_SETFD, 0) == 0)) {
    ::execve("/proc/self/exe", argv.data(), envp.data());
  }
  ::_exit(127);
}

/// Leaves the child unreaped, so that its id cannot pass to another process while we may kill it.
ChildProcess::End end_of(pid_t child) {
  siginfo_t end{};
  while (::waitid(P_PID, child, &end, WEXITED | WNOWAIT) != 0) {
    if (errno != EINTR) return {true, "it ended"};
  }
  const int status = end.si_status;
  if (end.si_code == CLD_EXITED)
    return {status == 0, fmt::format("it exited with status {}", status)};
  return {false, fmt::format("it was killed by signal {} ({})", status, ::strsignal(status))};
}

}  // namespace

ChildProcess::ChildProcess(std::vector<std::string> arguments, std::vector<std::string> variables,
                           int descriptor) {
  arguments.insert(arguments.begin(), program_invocation_name);
  for (char** variable = environ; *variable != nullptr; ++variable)
    variables.emplace_back(*variable);
  // By default OpenMP's threads spin for milliseconds at each barrier. On cores that other programs
  // share, that keeps the awaited thread from running. The setting is read only as a process loads.
  if (std::getenv("GOMP_SPINCOUNT") == nullptr && std::getenv("OMP_WAIT_POLICY") == nullptr) {
    variables.emplace_back("GOMP_SPINCOUNT=1000");
  }

  // The kernel's kill comes when the thread that forked ends, so that thread lasts as long as the
  // child does.
  std::promise<pid_t> started;
  std::future<pid_t> pid = started.get_future();
  std::promise<End> ended;
  end_ = ended.get_future().share();
  parent_ = std::thread([&, started = std::move(started), ended = std::move(ended)]() mutable {
    const pid_t child = launch_self(pointers(arguments), pointers(variables), descriptor);
    const int error = errno;
    started.set_value(child);
    ended.set_value(child < 0 ? End{false, system_message(error)} : end_of(child));
  });
  pid_ = pid.get();
  if (pid_ < 0) {
    parent_.join();
    throw Error("cannot start a process: {}", await_end().description);
  }
}

void ChildProcess::kill() const { ::kill(pid_, SIGKILL); }

ChildProcess::~ChildProcess() {
  kill();
  parent_.join();
  ::waitpid(pid_, nullptr, 0);
}

std::string ChildProcess::fate(std::chrono::milliseconds moment) const {
  return end_.wait_for(moment) == std::future_status::ready ? await_end().description : "";
}

void take_program_name() { ::prctl(PR_SET_NAME, program_invocation_short_name); }

}  // namespace troupe
