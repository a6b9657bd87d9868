// What `troupe` does about wrong input and dead processes.

#include <csignal>

#include <gmock/gmock.h>

#include "cli.hpp"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;

TEST(Faults, WrongFilesGiveOneLineAndStatusTwo) {
  const TempDir folder;
  const auto refused = [&](const std::string& name, const std::string& contents,
                           const std::string& cause) {
    write_file(folder / name, contents);
    expect_one_line({"train", "--data", folder / name}, 2, cause);
  };
  expect_one_line({"train", "--data", folder / "absent\n.txt"}, 2, "absent\\x0a.txt: No such file");
  expect_one_line({"train", "--data", folder.path()}, 2, "has no files");
  refused("empty.txt", "", "shorter than one batch: it has 0 tokens");
  refused("short.txt", std::string(768, 'x'),
          "it has 768 tokens to train on, and --batch 12 --seq 64 needs 769");
  refused("odd.BIN", "abc", "is truncated");
  refused("large.bin", std::string(200'000, '\0') + std::string("\0\1", 2),
          "token 100000 has the id 256");

  expect_one_line({"train", "--model", folder / "absent"}, 2, "there is no folder");
  expect_one_line({"train", "--model", folder.path()}, 2, "config.json: No such file");
  fs::copy(reference_gpt2(), folder / "model");
  fs::resize_file(folder / "model/model.safetensors", 10'000);
  expect_one_line({"train", "--model", folder / "model"}, 2, "truncated");
}

TEST(Faults, WrongFlagsGiveOneLineAndStatusTwo) {
  for (const auto& [line, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "give one of the commands"},
           {"train --stpes 1", "--stpes"},
           {"train --seq 257", "--seq 257 is longer than the model allows; use at most 256"},
           {"train --steps 0", "--steps: '0' is not a whole number from 1"},
           {"train --lr nan", "--lr: 'nan' is not a number"},
           {"train --max-time soon", "--max-time: 'soon'"},
           {"train --schedule fast", "is not one of: auto, 1f1b"},
           {"train --stages 11", "10 layers cannot fill 11 stages"},
           {"train --stages 2 --balance 5,4", "add up to the 10 layers"},
           {"train --eval-every 5", "--val-fraction"},
           {"train --val-fraction 1e-5", "holds out"},
           {"train --precision fp8", "--precision: "},
           {"eval --device tpu", "--device: "},
           {"train --lora-rank 4", "needs a --model with trained weights"},
           {"train --lora-alpha 4", "need --lora-rank"},
           {"eval --data x", "eval needs --model"},
           {"generate --model x --top-p 2", "--top-p: '2' is not a number from 0 to 1"},
           {"generate --model gpt2", "or ORG/NAME on the Hugging Face Hub"},
           {"tokenize --data x --out ids.txt", "must end in .bin"},
           {"train --nodes a:1,", "HOST:PORT"},
           {"train --resume", "--resume needs --out"},
           {"train --checkpoint-every 5", "--checkpoint-every needs --out"},
           {"train --replicas 3 --microbatches 2", "cannot share 2 microbatches"},
           {"keygen /dev/null", "is not an empty folder"},
           {"train --nodes a:1 --stages 2", "not both"},
           {"train --credentials /dev/null/absent", "authority.pem"},
           {"train --out /dev/null/out", "cannot make the folder"},
       }) {
    expect_one_line(words(line), 2, cause);
  }
}

TEST(Faults, ALogIsNotWrittenOverTheInputOrTheOtherLog) {
  const TempDir folder;
  const fs::path data = folder / "book.txt";
  write_file(data, "precious");
  expect_one_line({"train", "--data", data, "--trace", data}, 2, "would be part of --data");
  expect_one_line({"train", "--data", folder.path(), "--metrics", folder / "log"}, 2,
                  "part of --data");
  expect_one_line({"train", "--metrics", data, "--trace", data}, 2, "part of --metrics");
  EXPECT_EQ(read_file(data), "precious");
}

TEST(Faults, EarlierModelIsNotOverwritten) {
  const TempDir out;
  write_file(out / "model.safetensors", "precious");
  expect_one_line({"train", "--out", out.path()}, 2, "--overwrite");
  EXPECT_EQ(read_file(out / "model.safetensors"), "precious");
}

TEST(Faults, DivergedRunFailsAndSavesNothing) {
  const TempDir out;
  const Outcome outcome =
      run_troupe(words("train --steps 4 --batch 2 --seq 4 --lr 1e30", {"--out", out.path()}));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, testing::HasSubstr("has not been finite since step 2"));
  EXPECT_FALSE(fs::exists(out / "model.safetensors"));
  EXPECT_TRUE(fs::is_empty(out / "checkpoints"));
}

TEST(Faults, UnreachableNodeAndTakenPortGiveOneLineAndStatusOne) {
  const std::string nowhere = to_string(unused_address());
  expect_one_line({"train", "--nodes", nowhere}, 1, "cannot reach node " + nowhere);

  const TempDir keys;
  ASSERT_EQ(run_troupe({"keygen", keys.path()}).status, 0);
  const Process node = start_troupe({"node", "--credentials", keys.path()});
  const std::string taken = to_string(node.address());
  expect_one_line({"node", "--listen", taken}, 1, taken + ": the port is taken");
  expect_one_line({"train", "--nodes", taken}, 1, "other credentials");
}

/// A run that would go on for hours, and would never lose patience with a node.
class EndlessRun {
 public:
  explicit EndlessRun(const std::string& cluster)
      : driver(start_troupe(
            words("train --steps 1000000000 --batch 2 --seq 4 --microbatches 2 --patience 3600 " +
                  cluster))) {
    EXPECT_TRUE(eventually([this] { return driver.err().find("step 1/") != std::string::npos; }));
  }

  std::vector<pid_t> children() const {
    constexpr std::string_view mark = "(process ";
    const std::string log = driver.err();
    std::vector<pid_t> found;
    for (size_t at = 0; (at = log.find(mark, at)) != std::string::npos;) {
      found.push_back(std::stoi(log.substr(at += mark.size())));
    }
    return found;
  }

  Process driver;
};

TEST(Faults, KilledNodeIsNamedAndStartedAgain) {
  const EndlessRun run("--stages 2");
  const std::vector<pid_t> nodes = run.children();
  ::kill(nodes.at(1), SIGKILL);
  ASSERT_TRUE(eventually([&] { return run.children().size() == 5; })) << run.driver.err();
  EXPECT_THAT(run.driver.err(),
              testing::ContainsRegex(fmt::format("\nstage 1, on node [0-9.:]+ \\(process "
                                                 "{}\\), is lost: it was killed by signal 9",
                                                 nodes[1])));
  EXPECT_EQ(run.children()[3], nodes[0]);
  EXPECT_TRUE(is_running(run.children()[4]));
}

TEST(Faults, NothingOutlivesTheDriverHoweverItEnds) {
  for (const int signal : {SIGKILL, SIGTERM, SIGINT}) {
    EndlessRun run("--stages 2");
    const std::vector<pid_t> nodes = run.children();
    // Memory without a name in any file system ends with the processes that map it.
    const std::string maps = read_file(fmt::format("/proc/{}/maps", nodes.at(0)));
    EXPECT_THAT(maps, testing::AllOf(testing::HasSubstr("/memfd:troupe"),
                                     testing::Not(testing::HasSubstr("/dev/shm"))));
    ::kill(nodes.at(1), SIGSTOP);
    run.driver.signal(signal);
    EXPECT_EQ(run.driver.wait(), 128 + signal);
    EXPECT_TRUE(eventually([&] { return std::ranges::none_of(nodes, is_running); }));
  }
}

TEST(Faults, NodeOutlivesAKilledDriverAndTakesTheNextJob) {
  const Process node = start_troupe({"node"});
  const std::string cluster = "--nodes " + to_string(node.address());
  EndlessRun{cluster}.driver.signal(SIGKILL);
  const Outcome next = run_troupe(words("train --steps 1 --sample 0 " + cluster));
  EXPECT_EQ(next.status, 0) << next.err;
}

}  // namespace
}  // namespace troupe::test
