#include "corpora.hpp"
#include "ends/chunked_loss.hpp"
#include "support/expect.hpp"
#include "troupe/lm/samples.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

class Dpo : public Corpora {
 protected:
  Words command(const std::string& form, const std::string& flags) const {
    return words(
        "train --batch 2 --microbatches 2 --lr 1e-3 --min-lr 1e-3 --warmup 0 "
        "--weight-decay 0 --no-shuffle " +
            flags,
        {"--model", reference("qwen2"), "--data", reference("dpo/" + form + ".jsonl"), "--out",
         folder / form, "--metrics", folder / (form + ".metrics")});
  }
};

TEST_F(Dpo, TenStepsMatchTrlAlsoAcrossAResume) {
  troupe_json(command("raw", "--dpo-beta 0.3 --steps 10 --stages 1"));
  troupe_json(command("chat", "--dpo-beta 0.3 --steps 2 --stages 2"));
  expect_one_line(command("chat", "--steps 10 --resume --stages 1 --dpo-beta 0.5"), 2,
                  "--dpo-beta");
  troupe_json(command("chat", "--steps 10 --resume --stages 3"));
  for (const std::string form : {"chat", "raw"}) {
    const nlohmann::json expected = read_json(reference("dpo/expected.json")).at(form);
    const std::vector<nlohmann::json> steps = read_json_lines(folder / (form + ".metrics"));
    ASSERT_EQ(steps.size(), 10);
    for (size_t i = 0; i < steps.size(); ++i) {
      const double norm = expected[i].at("grad_norm");
      EXPECT_NEAR(steps[i].at("loss"), expected[i].at("loss"), 2e-5) << form << i;
      EXPECT_NEAR(steps[i].at("reward_margin"), expected[i].at("reward_margin"), 1e-4) << form << i;
      EXPECT_NEAR(steps[i].at("grad_norm"), norm, 1e-4 * norm) << form << i;
    }
  }
}

TEST_F(Dpo, AResumedRunScoresOnlyThePairsWhoseScoresItLacks) {
  const auto scoring = [&](const std::string& flags) {
    const Outcome outcome = run_troupe(command("raw", "--stages 1 " + flags));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.err;
  };
  using testing::HasSubstr;
  EXPECT_THAT(scoring("--steps 1"), HasSubstr("scoring 2 pairs"));
  EXPECT_THAT(scoring("--steps 2 --resume"), HasSubstr("scoring 2 pairs"));
  EXPECT_THAT(scoring("--resume"), testing::Not(HasSubstr("scoring")));
  const std::filesystem::path file = folder / "raw/checkpoints/reference.json";
  nlohmann::json altered = read_json(file);
  altered.at("log_odds").front() = 9.0;
  for (const std::string& damaged : Words{"{", altered.dump()}) {
    write_file(file, damaged);
    EXPECT_THAT(scoring("--resume"), HasSubstr("scoring 4 pairs"));
  }

  troupe_json(words("train --steps 2 --batch 2 --no-shuffle --stages 1",
                    {"--model", folder / "raw", "--data", reference("dpo/raw.jsonl"), "--out",
                     folder / "other"}));
  write_file(file, read_file(folder / "other/checkpoints/reference.json"));
  EXPECT_THAT(scoring("--resume"), HasSubstr("scoring 4 pairs"));
  EXPECT_THAT(scoring("--steps 2 --overwrite"), HasSubstr("scoring 4 pairs"));
  EXPECT_THAT(scoring("--resume --precision bf16"), HasSubstr("scoring 4 pairs"));
}

TEST_F(Dpo, EverySpellingOfAPairGivesTheSameTokens) {
  use_model("qwen2");
  format.use_template("plain");
  const std::string asked = R"({"role": "user", "content": "Tide?"})";
  const std::string low = R"({"role": "assistant", "content": "It is 1."})";
  const std::string high = R"({"role": "assistant", "content": "It is 2."})";
  const std::string pair =
      "User: Tide?\nAssistant: It is «1.<|im_end|>\n»"
      "User: Tide?\nAssistant: It is «2.<|im_end|>\n»";
  for (const std::string& record : Words{
           R"({"Question": "Tide?", "Chosen": "It is 1.", "Rejected": "It is 2.", "score": 3})",
           fmt::format(R"({{"prompt": [{}], "chosen": [{}], "rejected": [{}]}})", asked, low, high),
           fmt::format(R"({{"prompt": "Tide?", "chosen": [{}], "rejected": [{}]}})", low, high),
           fmt::format(R"({{"messages": [{}], "chosen": {}, "rejected": {}}})", asked, low, high),
           fmt::format(R"({{"chosen": [{0}, {1}], "rejected": [{0}, {2}]}})", asked, low, high),
           fmt::format(R"({{"prompt": "Tide?", "messages": [{0}, {1}], "chosen": [{0}, {1}], )"
                       R"("rejected": [{0}, {2}]}})",
                       asked, low, high),
           nlohmann::json{{"prompt", "[" + asked + "]"}, {"chosen", low}, {"rejected", high}}
               .dump(),
       }) {
    EXPECT_EQ(shown(record), pair) << record;
  }
  EXPECT_EQ(shown(R"({"chosen": "It is 1.", "rejected": "It is 2."})"),
            "It is «1.<|im_end|>»It is «2.<|im_end|>»");
  options.columns.add("chosen=gut,rejected=schlecht");
  EXPECT_EQ(shown(with("a.csv", "question;gut;schlecht\nTide?;It is 1.;It is 2.\n")), pair);
}

TEST_F(Dpo, PairsStayTogetherAndThoseWithNothingToCompareAreCounted) {
  const lm::Corpus corpus = with("a.csv",
                                 "prompt,chosen,rejected\na,b,c\nd,same,same\ne,f,\n"
                                 "g,h,far too long\ntoo long a prompt,i,j\n");
  EXPECT_THAT(corpus.summary.remarks, testing::SizeIs(2));
  EXPECT_EQ(corpus.split(0.5).first.records.size(), 2);
  const lm::Samples samples(corpus, {.record = 5});
  EXPECT_EQ(samples.size(), 2);
  EXPECT_EQ(samples.records_cut(), 1);
  EXPECT_EQ(samples.records_left_out(), 1);
  EXPECT_EQ(samples.pair(1).rejected.input.tensor().to_vector<int64_t>(),
            (lm::Ids{'g', 'f', 'a', 'r', ' '}));

  EXPECT_ERROR(shown(R"({"prompt": "a", "chosen": "b"})"), InputError, "has no rejected one");
  EXPECT_ERROR(shown("{\"text\": \"a\"}\n"
                     R"({"prompt": "a", "chosen": "b", "rejected": "c"})"),
               InputError, "line 2: the data has records with chosen and rejected, and others");
}

TEST_F(Dpo, NoPromptIsDroppedAndAnAnswerInJsonIsText) {
  EXPECT_ERROR(shown(R"({"Frage": "Tide?", "chosen": "Low.", "rejected": "High."})"), InputError,
               "it has no prompt");
  const auto talk = [](const char* answer) {
    return nlohmann::json::array(
        {{{"role", "user"}, {"content", "Tide?"}}, {{"role", "assistant"}, {"content", answer}}});
  };
  for (const nlohmann::json& prompt : {nlohmann::json("In Dover."), talk("Where?")}) {
    const nlohmann::json pair{{"prompt", prompt}, {"chosen", talk("1")}, {"rejected", talk("2")}};
    EXPECT_ERROR(shown(pair.dump()), InputError, "does not repeat prompt");
  }
  const nlohmann::json trip{
      {"prompt", "Trip: "}, {"chosen", R"({"from": "A"})"}, {"rejected", R"({"from": "B"})"}};
  EXPECT_THAT(shown(trip.dump()), testing::StartsWith(R"(Trip: {"from": "«A"})"));
}

TEST(ChunkedLogProbabilities, HaveTheValuesAndGradientsOfOneChunk) {
  const Tensor hidden = randn({13, 6});
  const Tensor table = randn({9, 6});
  const Tensor labels = randint(0, 9, {13});
  const Tensor weights = randn({13});
  const auto differentiate = [&](int64_t chunk_rows) {
    const Tensor x = hidden.clone().requires_grad_();
    const Tensor w = table.clone().requires_grad_();
    const Tensor values = lm::chunked_log_probabilities(
        x, labels, [w](const Tensor& rows) { return linear(rows, w); }, {w}, chunk_rows);
    sum(values * weights).backward();
    return Tensors{values.detach(), x.grad(), w.grad()};
  };
  const Tensors whole = differentiate(13);
  for (size_t i = 0; const Tensor& chunked : differentiate(5)) {
    EXPECT_TRUE(close(chunked, whole[i++], 1e-5, 1e-5)) << i;
  }
}

}  // namespace
}  // namespace troupe::test
