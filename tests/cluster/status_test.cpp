#include <csignal>

#include <fcntl.h>
#include <gmock/gmock.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net/socket.hpp"
#include "programs.hpp"

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

nlohmann::json status_of(const HostPort& node) {
  Process status = launch(fmt::format("troupe status --json --nodes {}", node));
  EXPECT_EQ(status.wait(), 0) << status.err();
  return nlohmann::json::parse(status.out()).at("nodes").at(0);
}

TEST(Status, TellsEachKindOfHealthApart) {
  const TempDir keys;
  ASSERT_EQ(launch("troupe keygen " + keys.path().string()).wait(), 0);
  const Process good = launch("troupe node --threads 3");
  const Process unet = launch("unet node");
  const Process foreign = launch("troupe node --credentials " + keys.path().string());
  const std::string nodes = fmt::format("--nodes {},{},{},{}", good.address(), unet.address(),
                                        foreign.address(), unused_address());
  Process json = launch("troupe status --json " + nodes);
  EXPECT_EQ(json.wait(), 1);
  EXPECT_EQ(json.err(), "troupe: 3 of 4 nodes cannot be used\n");
  const nlohmann::json all = nlohmann::json::parse(json.out()).at("nodes");
  ASSERT_EQ(all.size(), 4);
  EXPECT_EQ(all[0].at("address"), to_string(good.address()));
  EXPECT_EQ(all[0].at("health"), "up");
  EXPECT_EQ(all[0].at("threads"), 3);
  EXPECT_EQ(all[0].at("jobs"), nlohmann::json::array());
  EXPECT_GT(all[0].at("resident_bytes"), 1 << 20);
  EXPECT_GT(all[0].at("available_bytes"), 1 << 20);
  EXPECT_GT(status_of(good.address()).at("uptime_s"), all[0].at("uptime_s"));
  Process version = launch("troupe --version");
  version.wait();
  EXPECT_THAT(version.out(), HasSubstr(all[0].at("version").get<std::string>()));

  const std::vector<std::pair<std::string, std::string>> faults{
      {"other program", "it runs a different program"},
      {"unreachable", "other credentials"},
      {"unreachable", "Connection refused"}};
  Process table = launch("troupe status " + nodes);
  EXPECT_EQ(table.wait(), 1);
  for (size_t i = 0; i < faults.size(); ++i) {
    const auto& [health, problem] = faults[i];
    EXPECT_EQ(all[i + 1].at("health"), health);
    EXPECT_THAT(all[i + 1].at("problem").get<std::string>(), HasSubstr(problem));
    EXPECT_THAT(table.out(), testing::ContainsRegex(fmt::format("{} [^\n]*{}", health, problem)));
  }
  EXPECT_EQ(launch(fmt::format("unet status --nodes {}", unet.address())).wait(), 0);
  EXPECT_EQ(launch("troupe status").wait(), 2);
}

TEST(Status, AsksAllAtOnceAndGivesUpOnTheSilent) {
  const std::array mute{actors::listening_socket({}), actors::listening_socket({})};
  const std::string command =
      fmt::format("troupe status --nodes {},{} --patience ", actors::own_address(mute[0]),
                  actors::own_address(mute[1]));
  const Process patient = launch(command + "3600");
  for (const Descriptor& socket : mute) {
    EXPECT_NO_THROW(actors::Deadline(1min).await(socket.get(), POLLIN));
  }
  Process hasty = launch(command + "0.2");
  EXPECT_EQ(hasty.wait(), 1);
  EXPECT_THAT(hasty.out(), HasSubstr("it did not answer for 0.2 s"));
}

/// Two nodes at a job that would go on for hours. Nobody ever loses patience.
class BusyNodes : public testing::Test {
 protected:
  Process train(const std::string& flags) const {
    return launch(fmt::format("troupe train {} --patience 3600 --nodes {},{} {}", tiny_steps,
                              first.address(), second.address(), flags));
  }

  bool job_advances() const {
    const int64_t before = steps_logged(metrics);
    return eventually([&] { return steps_logged(metrics) > before + 1; });
  }

  void SetUp() override { ASSERT_TRUE(job_advances()) << driver.err(); }

  TempDir folder;
  std::filesystem::path metrics = folder / "metrics";
  Process first = launch("troupe node --patience 3600");
  Process second = launch("troupe node --patience 3600");
  Process driver = train("--steps 1000000000 --metrics " + metrics.string());
};

TEST_F(BusyNodes, NameTheirJobToStatusAndToARivalAndGoOn) {
  const std::string owner = fmt::format("(process {})", driver.pid());
  const nlohmann::json jobs = status_of(second.address()).at("jobs");
  ASSERT_EQ(jobs.size(), 1);
  EXPECT_EQ(jobs[0].at("stage"), 1);
  EXPECT_EQ(jobs[0].at("stages"), 2);
  EXPECT_GT(jobs[0].at("busy_s"), 0);
  EXPECT_THAT(jobs[0].at("driver").get<std::string>(), testing::EndsWith(owner));
  const std::string job =
      fmt::format("of 2 of the model '{}'", jobs[0].at("model").get<std::string>());

  Process table = launch(fmt::format("troupe status --nodes {}", first.address()));
  EXPECT_EQ(table.wait(), 0);
  EXPECT_THAT(table.out(), testing::AllOf(HasSubstr("busy: stage 0 " + job), HasSubstr(owner)));
  Process rival = train("--steps 1");
  EXPECT_EQ(rival.wait(), 1);
  EXPECT_THAT(rival.err(), testing::AllOf(HasSubstr("busy with another driver's job"),
                                          HasSubstr(job), HasSubstr(owner)));
  EXPECT_TRUE(job_advances());
}

/// Takes what waits in the pipes of a stopped process. Nodes on its host send it messages there.
std::string drain_pipes(pid_t process) {
  namespace fs = std::filesystem;
  std::string text;
  for (const fs::path& entry : fs::directory_iterator(fmt::format("/proc/{}/fd", process))) {
    // Inherited pipes belong to the test runner. A link's own are open for reading and writing.
    const auto both = fs::perms::owner_read | fs::perms::owner_write;
    if (!fs::is_fifo(entry) || (fs::symlink_status(entry).permissions() & both) != both) continue;
    const Descriptor pipe(::open(entry.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    std::string bytes(1 << 16, '\0');
    text.append(bytes, 0, std::max<ssize_t>(::read(pipe.get(), bytes.data(), bytes.size()), 0));
  }
  return text;
}

TEST_F(BusyNodes, TakeADriverThatComesBeforeTheNewsOfTheLastOnesDeath) {
  driver.signal(SIGSTOP);
  ::waitpid(driver.pid(), nullptr, WUNTRACED);
  Process next = train("--steps 1");
  // A node asks the stopped driver whether it is alive once the next driver's request has come.
  ASSERT_TRUE(eventually(
      [&] { return drain_pipes(driver.pid()).find("still-there") != std::string::npos; }));
  driver.signal(SIGKILL);
  EXPECT_EQ(next.wait(), 0) << next.err();
  EXPECT_TRUE(eventually([&] { return status_of(first.address()).at("jobs").empty(); }));
}

}  // namespace
}  // namespace troupe::test
