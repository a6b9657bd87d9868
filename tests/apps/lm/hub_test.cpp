#include "troupe/lm/hub.hpp"

#include <gmock/gmock.h>

#include "cli.hpp"
#include "mock_hub.hpp"
#include "support/expect.hpp"
#include "troupe/lm/model_folder.hpp"

namespace troupe::test {
namespace {

/// Sets a variable, for this process and its children, until the scope ends.
class Variable {
 public:
  Variable(const char* name, const std::string& value) : name_(name) {
    if (const char* outer = std::getenv(name)) outer_ = outer;
    ::setenv(name, value.c_str(), 1);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { ::setenv(name_, outer_.c_str(), 1); }

 private:
  const char* name_;
  std::string outer_;
};

class Downloads : public testing::Test {
 protected:
  int64_t requests_with(const std::string& text) {
    return std::ranges::count_if(server.take_requests(), [&](const std::string& request) {
      return request.find(text) != std::string::npos;
    });
  }

  void expect_whole(const std::filesystem::path& snapshot) const {
    for (const std::string& name : {shard, std::string("tokenizer.json")}) {
      EXPECT_TRUE(read_file(snapshot / name) == read_file(reference("llama") / name)) << name;
    }
  }

  Variable no_proxy{"no_proxy", "127.0.0.1"};
  MockHub server{reference("llama")};
  TempDir home;
  lm::Hub hub{.endpoint = server.endpoint(), .cache = home / "hub"};
  std::filesystem::path root = home / "hub/models--org--name";
  std::string shard = "model-00001-of-00002.safetensors";
};

TEST_F(Downloads, FillTheStandardCacheOnceForEachCommit) {
  const std::filesystem::path snapshot = hub.locate("org/name");
  expect_whole(snapshot);
  EXPECT_EQ(snapshot, root / "snapshots" / std::string(40, 'a'));
  EXPECT_EQ(read_file(root / "refs/main"), std::string(40, 'a'));
  EXPECT_THAT(read_symlink(snapshot / shard).string(),
              testing::MatchesRegex("../../blobs/[0-9a-f]{64}"));
  server.take_requests();
  EXPECT_EQ(hub.locate("org/name"), snapshot);
  EXPECT_EQ(server.take_requests().size(), 1);

  server.behave({.commit = std::string(40, 'b')});
  EXPECT_EQ(hub.locate("org/name"), root / "snapshots" / std::string(40, 'b'));
  EXPECT_EQ(requests_with("GET "), 0) << "the files are the same";
}

TEST_F(Downloads, AdapterBesideWholeWeightsAppliesToTheBaseThatItNames) {
  const std::filesystem::path both = home / "both";
  std::filesystem::copy(reference("llama"), both);
  std::filesystem::copy(reference("llama/adapter"), both);
  const MockHub other(both);
  hub.endpoint = other.endpoint();
  patch_json(both / "adapter_config.json", {{"base_model_name_or_path", "org/name"}});
  const lm::ModelFolder model = lm::ModelFolder::open("org/name", hub);
  EXPECT_GT(model.config.lora.rank, 0);
  expect_whole(model.base_location);
}

TEST_F(Downloads, GoOnWhereTheyBrokeOff) {
  server.behave({.most_bytes = 10'000});
  int64_t reached = 0;
  hub.on_progress = [&](const std::string& file, int64_t done, int64_t) {
    if (file == shard && done > 15'000) throw Error("stopped at {}", reached = done);
  };
  EXPECT_ERROR(hub.locate("org/name"), Error, "stopped");
  hub.on_progress = {};
  server.take_requests();
  expect_whole(hub.locate("org/name"));
  EXPECT_GT(requests_with(fmt::format("Range: bytes={}-", reached)), 0);
}

TEST_F(Downloads, StartAgainIfTheServerTakesNoRanges) {
  server.behave({.most_bytes = 10'000, .takes_ranges = false});
  EXPECT_ERROR(hub.locate("org/name"), Error, "run the command again");
  server.behave({.takes_ranges = false});
  expect_whole(hub.locate("org/name"));
}

TEST_F(Downloads, DamagedFileIsNotKept) {
  server.behave({.damages = true});
  EXPECT_ERROR(hub.locate("org/name"), Error, "its checksum is wrong");
  server.behave({});
  expect_whole(hub.locate("org/name"));
}

TEST_F(Downloads, FileThatTheStoreLacksIsNotRecordedAsAbsent) {
  server.behave({.loses_files = true});
  EXPECT_ERROR(hub.locate("org/name"), Error, "the host that stores it answers with status 404");
  const std::filesystem::path absent = root / ".no_exist" / std::string(40, 'a');
  EXPECT_TRUE(exists(absent / "vocab.json"));
  EXPECT_FALSE(exists(absent / shard));
  server.behave({});
  expect_whole(hub.locate("org/name"));
}

TEST_F(Downloads, OnlyAnAdaptersBaseMayLackAnOrganization) {
  std::filesystem::copy(reference("llama/adapter"), home / "adapter");
  patch_json(home / "adapter/adapter_config.json", {{"base_model_name_or_path", "name"}});
  EXPECT_EQ(lm::ModelFolder::open(home / "adapter", hub).base_location,
            home / "hub/models--name/snapshots" / std::string(40, 'a'));
  EXPECT_ERROR(hub.locate("name"), InputError, "a model is a folder");
}

TEST_F(Downloads, GatedModelNeedsTheTokenWhichGoesOnlyToTheHub) {
  server.behave({.token = "hf_secret"});
  EXPECT_ERROR(hub.locate("org/name"), InputError, "org/name is gated");
  EXPECT_ERROR(hub.locate("org/name"), InputError, "HF_TOKEN");
  hub.token = "hf_secret\r\nX-Other: 1";
  EXPECT_ERROR(hub.locate("org/name"), InputError, "a character that no token has");
  hub.token = "hf_secret";
  server.take_requests();
  expect_whole(hub.locate("org/name"));
  for (const std::string& request : server.take_requests()) {
    EXPECT_EQ(request.find(hub.token) == std::string::npos,
              request.find("/resolve/") == std::string::npos)
        << request;
  }
}

TEST_F(Downloads, WithoutTheHubOnlyAWholeCopyWillDo) {
  const lm::Hub offline{.endpoint = hub.endpoint, .cache = hub.cache, .offline = true};
  const lm::Hub cut_off{.endpoint = "http://" + to_string(unused_address()), .cache = hub.cache};
  const std::filesystem::path snapshot = hub.locate("org/name", lm::Hub::Part::without_weights);
  EXPECT_EQ(requests_with("safetensors"), 0);
  EXPECT_ERROR(offline.locate("org/name"), InputError, "HF_HUB_OFFLINE");
  EXPECT_ERROR(cut_off.locate("org/name"), Error, "the Hub does not answer");

  hub.locate("org/name");
  server.take_requests();
  EXPECT_EQ(offline.locate("org/name"), snapshot);
  EXPECT_EQ(cut_off.locate("org/name"), snapshot);
  remove(snapshot / "tokenizer.json");
  EXPECT_ERROR(offline.locate("org/name"), InputError, "not whole");
  EXPECT_THAT(server.take_requests(), testing::IsEmpty());
}

TEST_F(Downloads, BusyHubIsAskedAgainWhenItSays) {
  server.behave({.statuses = {503, 408, 429}});
  std::vector<std::string> notices;
  hub.on_notice = [&](const std::string& line) { notices.push_back(line); };
  expect_whole(hub.locate("org/name"));
  EXPECT_THAT(notices, testing::Contains(testing::HasSubstr("status 429; trying again")));

  server.behave({.statuses = {429}});
  hub.cache = home / "other";
  notices.clear();
  hub.locate("org/name");
  EXPECT_THAT(notices, testing::ElementsAre(testing::EndsWith("again in 1 s")));
}

TEST_F(Downloads, WholeCopyServesWhenTheHubRefuses) {
  const std::filesystem::path snapshot = hub.locate("org/name");
  for (const int status : {401, 403, 400, 503}) {
    server.behave({.statuses = {status}});
    EXPECT_EQ(hub.locate("org/name"), snapshot) << status;
  }
  server.take_requests();
  EXPECT_EQ(hub.locate("org/name@" + snapshot.filename().string()), snapshot);
  EXPECT_THAT(server.take_requests(), testing::IsEmpty()) << "a commit never changes";
}

TEST_F(Downloads, CopyThatLacksASettingsFileDoesNotStandIn) {
  const std::string pinned = "org/name@" + std::string(40, 'a');
  for (const char* name : {"tokenizer_config.json", "generation_config.json"}) {
    server.behave({.busy_file = name});
    const std::filesystem::path snapshot = hub.locate(pinned, lm::Hub::Part::without_weights);
    EXPECT_TRUE(exists(snapshot / name)) << name;
    remove(snapshot / "generation_config.json");
  }
}

// Permissions would not stop root, so files stand where the cache's folders should be.
TEST_F(Downloads, CacheThatCannotBeWrittenServesWhatItHas) {
  const std::filesystem::path snapshot = hub.locate("org/name");
  for (const std::filesystem::path& folder : {root / ".no_exist", hub.cache / ".locks"}) {
    remove_all(folder);
    write_file(folder, "");
  }
  EXPECT_EQ(hub.locate("org/name"), snapshot);
  write_file(root / "snapshots" / std::string(40, 'b'), "");
  server.behave({.commit = std::string(40, 'b')});
  EXPECT_EQ(hub.locate("org/name"), snapshot);
}

TEST_F(Downloads, BlobsMayBeSharedBetweenModels) {
  const std::filesystem::path blob = canonical(hub.locate("org/name") / "tokenizer.json");
  const std::filesystem::path shared = hub.cache / "blobs/cc" / std::string(64, 'c');
  create_directories(shared.parent_path());
  rename(blob, shared);
  create_symlink(shared, blob);
  EXPECT_TRUE(lm::ModelFolder::open("org/name", hub).has_tokenizer());
}

TEST_F(Downloads, MirrorMayLeaveOutLengthsAndABranchMayHaveSigns) {
  server.behave({.branch = "v1%2Bchat%2Fx", .tells_lengths = false, .cuts_once = true});
  expect_whole(hub.locate("org/name@v1+chat/x"));
  EXPECT_TRUE(exists(root / "refs/v1+chat/x"));
  EXPECT_NO_THROW(lm::ModelFolder::open("org/name@v1+chat/x", hub));
}

TEST_F(Downloads, UnknownArchitectureIsRefusedBeforeItsWeights) {
  std::filesystem::copy(reference("llama"), home / "odd");
  patch_json(home / "odd/config.json", {{"model_type", "mamba"}});
  MockHub odd(home / "odd");
  hub.endpoint = odd.endpoint();
  EXPECT_ERROR(lm::ModelFolder::open("org/name", hub), InputError, "mamba");
  EXPECT_THAT(odd.take_requests(), testing::Each(testing::Not(testing::HasSubstr("safetensors"))));
}

TEST(HubVariables, PathsMayNameOtherVariables) {
  const Variable scratch("TROUPE_TEST_SCRATCH", "/scratch");
  const Variable cache("HF_HUB_CACHE",
                       "$TROUPE_TEST_SCRATCH/a${TROUPE_TEST_SCRATCH}/$TROUPE_UNSET");
  EXPECT_EQ(lm::Hub::from_environment().cache, "/scratch/a/scratch/$TROUPE_UNSET");
}

TEST_F(Downloads, WhatIsNoModelIsRefusedByName) {
  EXPECT_ERROR(hub.locate("org/other"), InputError, "no open model of that name");
  EXPECT_ERROR(hub.locate("org/name@v9"), InputError, "has no revision v9");
  for (const char* name : {"../name", "org/name@../x", "org/", "/name", "org/a b", "a/b/c"}) {
    EXPECT_ERROR(hub.locate(name), InputError, "a model is a folder");
  }
  EXPECT_ERROR(hub.locate(std::string(".\0x", 3)), InputError, "cannot hold a NUL");
  server.behave({.commit = "../elsewhere"});
  EXPECT_ERROR(hub.locate("org/name"), Error, "does not give the commit");

  write_file(home / "old/config.json", "{}");
  write_file(home / "old/pytorch_model.bin", "PK");
  const MockHub old(home / "old");
  hub.endpoint = old.endpoint();
  EXPECT_ERROR(hub.locate("org/name"), InputError, "only as a pickle");
}

TEST_F(Downloads, CommandsTakeAHubNameAndTheUsualVariables) {
  server.behave({.token = "hf_saved"});
  const std::array<Variable, 8> variables{{{"HF_ENDPOINT", server.endpoint() + "/"},
                                           {"HF_HOME", home.path()},
                                           {"HF_HUB_CACHE", ""},
                                           {"HUGGINGFACE_HUB_CACHE", ""},
                                           {"HF_HUB_OFFLINE", "0"},
                                           {"HF_HUB_DISABLE_PROGRESS_BARS", ""},
                                           {"HF_TOKEN", ""},
                                           {"HF_TOKEN_PATH", ""}}};
  const Words train = words("train --model org/name@main --steps 1 --batch 1 --lora-rank 1",
                            {"--data", reference("text/sample.txt"), "--out", home / "adapter"});
  expect_one_line(train, 2, "HF_TOKEN");
  write_file(home / "token", "hf_saved\n");
  EXPECT_THAT(run_troupe(train).err, testing::HasSubstr("downloading " + shard));
  EXPECT_TRUE(exists(root / "refs/main"));

  const nlohmann::json saved = read_json(home / "adapter/adapter_config.json");
  EXPECT_EQ(saved.at("base_model_name_or_path"), "org/name");
  EXPECT_EQ(saved.at("revision"), "main");
  EXPECT_EQ(run_troupe({"merge", "--model", home / "adapter", "--out", home / "merged"}).status, 0);
}

}  // namespace
}  // namespace troupe::test
