#include <gmock/gmock.h>

#include "cli.hpp"
#include "troupe/lm/model_folder.hpp"

namespace troupe::test {
namespace {

TEST(GenerateCommand, TunedModelGivesItsAnswerAndStops) {
  const TempDir out;
  troupe_json(words("train --stages 1 --steps 150 --batch 3 --lr 2e-2",
                    {"--model", reference("qwen2"), "--data", reference("text/chats.jsonl"),
                     "--out", out.path()}));
  Words ask = words("generate --stages 2 --chat --temperature 0",
                    {"--model", out.path(), "--prompt", "Who marked the chart?"});
  EXPECT_EQ(run_troupe(ask).out, "The keeper did, in pencil.\n");
  ask.emplace_back("--json");
  const nlohmann::json answer = troupe_json(ask);
  EXPECT_EQ(answer.at("text"), "The keeper did, in pencil.");
  EXPECT_EQ(answer.at("ids").back(), lm::TextFormat::read(out.path()).eos.value());
}

TEST(GenerateCommand, PromptThatTheModelCannotTakeIsRefused) {
  const auto refused = [](const std::string& prompt, const char* flag, const std::string& cause) {
    expect_one_line({"generate", "--model", reference_gpt2(), "--prompt", prompt, flag}, 2, cause);
  };
  refused(std::string(24, 'A'), "--json", "has 24 tokens, and the model takes at most 23");
  refused("z", "--json", "the id 122, which is outside the model's vocabulary of 101");
  refused("A", "--chat", "outside the model's vocabulary of 101");
}

class Generating : public testing::Test {
 protected:
  Generating() { std::filesystem::copy(reference("qwen2"), model.path()); }

  nlohmann::json ids_with(const nlohmann::json& settings, const std::string& flags = "") const {
    write_file(model / "generation_config.json", settings.dump());
    return troupe_json(words("generate --json --prompt The " + flags, {"--model", model.path()}))
        .at("ids");
  }

  /// `input` is in the notation of printf(1).
  Outcome piped(const std::string& input, const std::string& flags = "") const {
    Process shell("/bin/sh", {"-c", R"(printf "$1" | "$2" generate --max-tokens 8 --model "$3" $4)",
                              "sh", input, troupe_program(), model.path(), flags});
    return {shell.wait(), shell.out(), shell.err()};
  }

  TempDir model;
};

TEST_F(Generating, SaysThatItsLimitAndNotTheModelHasEndedTheText) {
  const Outcome outcome =
      run_troupe(words("generate --json --prompt The --max-tokens 2", {"--model", model.path()}));
  EXPECT_THAT(outcome.err, testing::HasSubstr("--max-tokens"));
  EXPECT_EQ(nlohmann::json::parse(outcome.out).at("finish_reason"), "length");
}

TEST_F(Generating, TakesThePromptFromAPipe) {
  const Outcome given = piped("", "--temperature 0 --prompt ferry");
  EXPECT_NE(piped("", "--temperature 0").out, given.out);
  for (const char* input : {"ferry", R"(ferry\n)", R"(\357\273\277ferry\r\n)"}) {
    EXPECT_EQ(piped(input, "--temperature 0").out, given.out) << input;
  }
  EXPECT_THAT(piped(R"(\377)").err, testing::HasSubstr("standard input, line 1"));
}

TEST_F(Generating, PromptsOfEveryFormatGetTheAnswersThatEachGetsAlone) {
  const auto ids_of = [&](const std::string& name, const std::string& contents, const char* flags) {
    write_file(model / name, contents);
    const Outcome outcome = run_troupe(words(fmt::format("generate --max-tokens 6 {}", flags),
                                             {"--model", model.path(), "--prompts", model / name}));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    write_file(model / "out", outcome.out);
    nlohmann::json ids;
    for (const nlohmann::json& line : read_json_lines(model / "out")) ids.push_back(line.at("ids"));
    return ids;
  };
  const auto alone = [&](const char* flags) {
    return troupe_json(words(fmt::format("generate --json --max-tokens 6 --chat {}", flags),
                             {"--model", model.path()}))
        .at("ids");
  };
  const nlohmann::json expected{alone("--prompt Who? --seed 0"), alone("--prompt Où? --seed 1")};
  EXPECT_EQ(ids_of("a.txt", "\uFEFFWho?\r\n\r\nOù?", "--chat --stages 2"), expected);
  EXPECT_EQ(ids_of("a.csv", "Id;Frage\n1;Who?\n2;Où?\n", "--columns question=frage"), expected);
  EXPECT_EQ(ids_of("a.csv", "prompt,answer\nWho?,Me.\nOù?,Ici.\n", ""), expected);
  EXPECT_EQ(ids_of("a.jsonl",
                   R"({"id": 7, "question": "Who?", "answer": "Me."})"
                   "\n"
                   R"({"messages": [{"role": "user", "content": "Où?"}, )"
                   R"({"role": "assistant", "content": "Ici."}]})",
                   "--sequences 1"),
            expected);
  EXPECT_EQ(read_json_lines(model / "out").at(0).at("input").at("id"), 7);

  write_file(model / "a.txt", "fine\n" + std::string(400, '~'));
  expect_one_line({"generate", "--model", model.path(), "--prompts", model / "a.txt"}, 2,
                  "a.txt, line 2: the prompt has 400 tokens");
}

TEST_F(Generating, ChatRemembersItsTurnsUntilTheyAreClearedOrFillTheContext) {
  Process shell("/bin/sh",
                {"-c", R"(printf "$1" | "$2" chat --max-tokens 5 --temperature 0 --model "$3")",
                 "sh", R"(Who?\nWho?\n/clear\nWho?\r\nA\nB\nC\nD\nE\nF\nG\n/exit\nWho?\n)",
                 troupe_program(), model.path()});
  EXPECT_EQ(shell.wait(), 0) << shell.err();
  const std::string first =
      run_troupe(words("generate --chat --prompt Who? --max-tokens 5 --temperature 0",
                       {"--model", model.path()}))
          .out;
  const std::string out = shell.out();
  EXPECT_THAT(out, testing::StartsWith(first));
  EXPECT_GT(out.find(first, 1), first.size());
  EXPECT_NE(out.find(first, 1), std::string::npos);
  EXPECT_THAT(shell.err(), testing::HasSubstr("forgets the oldest"));
}

TEST_F(Generating, FollowsTheModelsSettingsUnlessAFlagSaysOtherwise) {
  const nlohmann::json none = nlohmann::json::object();
  const nlohmann::json greedy = ids_with(none, "--temperature 0 --max-tokens 12");
  EXPECT_EQ(ids_with({{"do_sample", false}, {"max_new_tokens", 12}}), greedy);
  EXPECT_EQ(ids_with({{"do_sample", true}, {"top_k", 1}, {"max_new_tokens", 12}}), greedy);
  EXPECT_EQ(ids_with({{"do_sample", true}, {"temperature", 3}, {"top_p", 0.5}}),
            ids_with(none, "--temperature 3 --top-p 0.5 --top-k 50"));
  EXPECT_EQ(
      ids_with({{"do_sample", true}, {"max_new_tokens", 5}}, "--temperature 0 --max-tokens 12"),
      greedy);
  const std::vector<int64_t> fresh =
      ids_with({{"do_sample", false}, {"repetition_penalty", 1000}}, "--max-tokens 30");
  EXPECT_EQ(std::set(fresh.begin(), fresh.end()).size(), fresh.size());

  write_file(model / "generation_config.json", R"({"num_beams": 4})");
  EXPECT_THAT(piped("").err, testing::HasSubstr("num_beams"));
  write_file(model / "generation_config.json", R"({"temperature": "warm"})");
  expect_one_line({"generate", "--model", model.path()}, 2, "temperature");
}

}  // namespace
}  // namespace troupe::test
