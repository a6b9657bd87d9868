#include "troupe/testing/processes.hpp"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <fstream>
#include <thread>

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "troupe/actors/program.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::test {

int serve_or_test(int argc, const char* const* argv, const std::function<int()>& tests) {
  if (argc > 1 && std::string_view(argv[1]) == "node") return Program("").run(argc, argv);
  const TempDir config;
  ::setenv("XDG_CONFIG_HOME", config.path().c_str(), 1);
  ::setenv("XDG_CACHE_HOME", (config / "cache").c_str(), 1);
  return tests();
}

bool eventually(const std::function<bool()>& condition) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 120s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(5ms);
  }
  return true;
}

HostPort unused_address() {
  // The socket stays bound, so that no other test is given the port, but it never listens.
  static const Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  static_cast<void>(::bind(socket.get(), reinterpret_cast<sockaddr*>(&address), size));
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return {.port = ntohs(address.sin_port)};
}

bool is_running(pid_t process) {
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), status);
  return !status.empty() && status.find(") Z") == std::string::npos;
}

Process::Process(const std::filesystem::path& program, const std::vector<std::string>& arguments) {
  std::vector<std::string> words{program};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  const Descriptor in(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  const Descriptor out(::open((folder_ / "out").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  const Descriptor err(::open((folder_ / "err").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));

  pid_ = ::fork();
  if (pid_ < 0) throw Error("cannot fork");
  if (pid_ > 0) return;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  static_cast<void>(std::signal(SIGINT, SIG_DFL));  // A shell ignores it in background jobs.
  ::dup2(in.get(), STDIN_FILENO);
  ::dup2(out.get(), STDOUT_FILENO);
  ::dup2(err.get(), STDERR_FILENO);
  ::execv(argv[0], argv.data());
  ::_exit(127);
}

Process::~Process() {
  signal(SIGKILL);
  wait();
}

void Process::signal(int number) const {
  if (!status_) ::kill(pid_, number);
}

int Process::wait() {
  if (int status = 0; !status_ && ::waitpid(pid_, &status, 0) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return status_.value_or(-1);
}

HostPort Process::address() const {
  eventually([this] { return out().ends_with('\n') || !is_running(pid_); });
  const std::string line = out();
  if (line.empty()) throw Error("the node does not listen: {}", err());
  const size_t start = line.rfind(' ') + 1;
  return HostPort::parse(line.substr(start, line.size() - start - 1));
}

}  // namespace troupe::test
