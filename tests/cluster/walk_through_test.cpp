// Runs each command in docs/clusters.md, as it stands there, on the host that its prompt names.

#include <algorithm>
#include <sstream>

#include <gmock/gmock.h>

#include "hosts.hpp"
#include "programs.hpp"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

struct Typed {
  std::string host, line;
};

std::vector<Typed> documented_commands() {
  std::vector<Typed> commands;
  std::istringstream page(read_file(source_dir() / "docs/clusters.md"));
  bool is_console = false;
  for (std::string line; std::getline(page, line);) {
    if (line.starts_with("```")) is_console = line == "```console";
    const size_t prompt = line.find("$ ");
    if (!is_console || prompt == std::string::npos) continue;
    for (std::string more; line.ends_with('\\') && std::getline(page, more);) line += '\n' + more;
    commands.push_back({line.substr(0, prompt), line.substr(prompt + 2)});
  }
  return commands;
}

class WalkThrough : public Hosts {
 protected:
  /// Only the desk has data.
  void provide_data() const {
    fs::copy(source_dir() / "README.md", work("desk") / "book.txt");
    const std::string header{0, 0, 8, 3, 0, 0, 0, 64, 0, 0, 0, 28, 0, 0, 0, 28};
    for (const char* name : {"train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte.gz"}) {
      write_file(work("desk") / "fashion" / name, header + std::string(size_t{64} * 28 * 28, 100));
    }
  }

  /// The hosts have no SSH, so this stands in for "scp -rp ~/FOLDER ADDRESS:".
  void copy_between_homes(const Typed& command) const {
    for (const auto& [host, address] : addresses) {
      const std::string start = "scp -rp ~/";
      const std::string end = fmt::format(" {}:", address);
      if (!command.line.starts_with(start) || !command.line.ends_with(end)) continue;
      const std::string folder =
          command.line.substr(start.size(), command.line.size() - start.size() - end.size());
      fs::copy(home(command.host) / folder, home(host) / folder, fs::copy_options::recursive);
      return;
    }
    throw Error("no stand-in for: {}", command.line);
  }

  void type(const Typed& command) {
    if (command.line.starts_with("scp ")) {
      copy_between_homes(command);
    } else if (!command.line.ends_with('&')) {
      printed += run(command.host, command.line);
    } else if (Process& process =
                   start(command.host, command.line.substr(0, command.line.size() - 1));
               command.line.find(" node ") != std::string::npos) {
      EXPECT_EQ(process.address().host, addresses.at(command.host));
      nodes.push_back(&process);
    } else {
      workers.push_back(&process);
    }
  }

  std::string printed;
  std::vector<Process*> nodes;
  std::vector<Process*> workers;
};

TEST_F(WalkThrough, WorksAsWrittenBetweenHosts) {
  provide_data();
  for (const Typed& command : documented_commands()) type(command);

  EXPECT_THAT(printed, testing::ContainsRegex("10.0.0.2:7001 +up .* idle"));
  EXPECT_TRUE(has_weights_of(work("desk") / "model",
                             "--steps 10 --data " + (work("desk") / "book.txt").string()));
  EXPECT_THAT(printed,
              testing::AllOf(HasSubstr("stages: 2;"), HasSubstr("PSNR of 64 test images")));
  EXPECT_THAT(printed, HasSubstr("step 100: loss 0.000")) << "from the actors";

  EXPECT_EQ(nodes.size(), 4);
  for (const Process* node : nodes) EXPECT_TRUE(is_running(node->pid())) << node->err();
  EXPECT_EQ(workers.size(), 2);
  for (Process* worker : workers) EXPECT_EQ(worker->wait(), 0) << worker->err();
  EXPECT_TRUE(fs::is_empty(work("one")) && fs::is_empty(work("two")));
}

TEST_F(Hosts, NodeIsOutOfReachUnlessToldWhereToListen) {
  for (const char* flag : {"", "--listen 7001", "--listen :7002"}) {
    const HostPort address = start("one", fmt::format("troupe node {}", flag)).address();
    EXPECT_EQ(address.host, "127.0.0.1");
    EXPECT_THAT(run("one", fmt::format("troupe status --nodes {}", address)), HasSubstr(" up "));
    Process& outsider =
        start("desk", fmt::format("troupe status --nodes 10.0.0.1:{}", address.port));
    EXPECT_EQ(outsider.wait(), 1);
    EXPECT_THAT(outsider.out(), HasSubstr("Connection refused"));
  }
}

}  // namespace
}  // namespace troupe::test
