// What a record's keys mean, and so what is learned from it.

#include "corpora.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;
using Cases = std::vector<std::pair<std::string, std::string>>;

/// In the template "plain", whose EOS is `<|im_end|>` here.
class Records : public Corpora {
 protected:
  Records() {
    use_model("qwen2");
    format.use_template("plain");
  }

  const std::string parking = "User: Parking?\nAssistant:« Behind.<|im_end|>»\n";
};

TEST_F(Records, EverySpellingOfAConversationGivesTheSameTokens) {
  const std::string question = R"({"role": "user", "content": "Parking?"})";
  const std::string answer = R"({"role": "assistant", "content": "Behind."})";
  for (const std::string& record : Words{
           fmt::format(R"({{"id": 7, "messages": [{}, {}]}})", question, answer),
           fmt::format(R"({{"prompt": [{}], "completion": [{}]}})", question, answer),
           fmt::format(R"({{"prompt": "Parking?", "messages": [{}, {}]}})", question, answer),
           fmt::format(R"({{"Messages": [{{"Role": "User", "Content": "Parking?"}}, {}]}})",
                       answer),
           fmt::format(R"({{"messages": [{{"role": "user", "content": [{{"type": "text", )"
                       R"("text": "Park"}}, {{"type": "text", "text": "ing?"}}]}}, {}]}})",
                       answer),
           R"({"conversations": [{"from": "human", "value": "Parking?"}, )"s +
               R"({"from": "gpt", "value": "Behind."}]})",
           R"({"question": "Parking?", "answer": "Behind.", "weight": "1.0", "train": 1})",
           R"({"instruction": "Parking?", "input": "", "output": "Behind."})",
           R"({"input": "Parking?", "output": "Behind.", "system": null})",
           R"({"Question": "Parking?", "Answer": "Behind."})",
           R"({"prompt": "Parking?", "response": "Behind."})",
       }) {
    EXPECT_EQ(shown(record), parking) << record;
  }
}

TEST_F(Records, CompletionGetsNoPrefixSpace) {
  format.tokenizer = lm::Tokenizer::read(reference("bpe/mistral.json"));
  format.eos = format.tokenizer.id_of("</s>");
  options.vocabulary = format.tokenizer.size();
  EXPECT_EQ(shown(R"({"prompt": "the:", "completion": "tide"})"), "<s> the:«tide</s>»");
}

TEST_F(Records, EveryFileFormatGivesTheSameTokens) {
  for (const auto& [name, contents] : Cases{
           {"a.json", "[\n  {\"question\": \"Parking?\",\n   \"answer\": \"Behind.\"}\n]\n"},
           {"a.txt", "{\"question\": \"Parking?\", \"answer\": \"Behind.\"}\n"},
           {"a.csv", "\uFEFFQuestion;Answer\r\n;\r\nParking?;\"Behind.\"\r\n"},
           {"a.tsv", "Our guests' questions\n\nquestion\tanswer\nParking?\tBehind.\n"},
       }) {
    EXPECT_EQ(shown(with(name, contents)), parking) << name;
  }
}

TEST_F(Records, KeysThatBearOnWhatIsLearnedAreHonoured) {
  for (const auto& [record, text] : Cases{
           {R"({"system": "Be brief.", "question": "Parking?", "answer": "Behind."})",
            "System: Be brief.\n" + parking},
           {R"({"system": "Be brief.", "messages": [{"role": "user", "content": "Parking?"}, )"
            R"({"role": "assistant", "content": "Behind."}]})",
            "System: Be brief.\n" + parking},
           {R"({"messages": [{"role": "user", "content": "Hi"}, )"
            R"({"role": "assistant", "content": "No idea.", "train": false}, )"
            R"({"role": "user", "content": "Parking?"}, )"
            R"({"role": "assistant", "content": "Behind.", "weight": 1}]})",
            "User: Hi\nAssistant: No idea.<|im_end|>\n" + parking},
           {R"({"history": [["Hi", "Hello"]], "instruction": "Parking?", "output": "Behind."})",
            "User: Hi\nAssistant:« Hello<|im_end|>»\n" + parking},
           {R"({"instruction": "Add.", "input": "3, 4", "output": 7})",
            "User: Add.\n\n3, 4\nAssistant:« 7<|im_end|>»\n"},
           {R"({"prompt": "Tide:", "completion": " low"})", "Tide:« low<|im_end|>»"},
       }) {
    EXPECT_EQ(shown(record), text);
  }
}

TEST_F(Records, ToolCallsAreLearnedAndTheirResultsAreNot) {
  const std::string text =
      "System: You can call these tools:\n{\"name\": \"hours\"}\nUser: Open?\nAssistant:"
      R"(« <tool_call>{"name": "hours", "arguments": {"day": 5}}</tool_call><|im_end|>»)"
      "\nTool: 9-17\nAssistant:« Yes.<|im_end|>»\n";
  for (const char* arguments : {R"({"day": 5})", R"("{\"day\":5}")"}) {
    EXPECT_EQ(shown(fmt::format(
                  R"({{"tools": [{{"name": "hours"}}], "messages": [{{"role": "user", "content": )"
                  R"("Open?"}}, {{"role": "assistant", "content": null, "tool_calls": [{{"type": )"
                  R"("function", "function": {{"name": "hours", "arguments": {}}}}}]}}, {{"role": )"
                  R"("tool", "content": "9-17"}}, {{"role": "assistant", "content": "Yes."}}]}})",
                  arguments)),
              text);
  }
}

TEST_F(Records, RecordThatCannotBeHonouredIsNamedWithItsLineAndCause) {
  const std::string pair = R"("question": "a", "answer": "b")";
  for (const auto& [line, cause] : Cases{
           {R"({"frage": "a"})", "a record needs text, or messages"},
           {R"({"completion": "b"})", "a record needs text, or messages"},
           {R"({"text": 7})", "text is 7, but must be a string"},
           {R"({"text": "a", "completion": "b"})", "it has both text and completion"},
           {R"({"text": "a", "prompt": "b"})", "it has both text and prompt"},
           {"{" + pair + R"(, "output": "c"})", "it has both answer and output"},
           {"{" + pair + R"(, "rejected": "c"})", "it ranks answers"},
           {"{" + pair + R"(, "weight": 0})", "weight is 0, but every record counts the same"},
           {"{" + pair + R"(, "train": "No"})", R"(train is "No", but every record)"},
           {"{" + pair + R"(, "label": 0})", "label is 0, but every record"},
           {R"({"answer": "Not b.", "messages": [{"role": "assistant", "content": "b"}]})",
            "it has both messages and answer"},
           {R"({"messages": [{"role": "assistant", "content": [{"type": "x", "text": "a"}]}]})",
            "message 1: a part of content is"},
           {"{" + pair + R"(, "images": ["a.png"]})", "only text can be learned"},
           {R"({"prompt": "a", "completion": "b", "system": "c"})",
            "prompt and completion are raw text, which has no place for system"},
           {R"({"messages": [{"role": "bot", "content": ""}]})", R"(message 1: role is "bot")"},
           {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})",
            "message 1: a part of content is"},
           {R"({"messages": [{"role": "user", "content": ""}]})", "no message is the assistant's"},
       }) {
    EXPECT_ERROR(with("data.jsonl", "{\"text\": \"a\"}\r\n\r\n" + line + "\n"), InputError,
                 "data.jsonl, line 3: " + cause);
  }
}

TEST_F(Records, AToolsResultIsKeptWhole) {
  for (const auto& [result, text] : Cases{
           {"[]", "[]"},
           {R"([{"type": "text", "text": "a"}])", "a"},
           {R"([{"type": "text", "text": "a", "stars": 5}])",
            R"([{"type":"text","text":"a","stars":5}])"},
           {R"([{"type": "ferry"}])", R"([{"type":"ferry"}])"},
       }) {
    EXPECT_EQ(shown(R"({"messages": [{"role": "tool", "content": )" + result +
                    R"(}, {"role": "assistant", "content": "Yes."}]})"),
              "Tool: " + text + "\nAssistant:« Yes.<|im_end|>»\n");
  }
}

TEST_F(Records, RowsThatAreNotFilledInAreLeftOutAndCounted) {
  for (const char* row :
       {R"({"question": "a", "answer": null})", R"({"question": "a", "answer": " "})",
        R"({"question": "", "answer": "b"})",
        R"({"messages": [{"role": "assistant", "content": ""}]})"}) {
    const lm::Corpus corpus =
        with("a.jsonl", row + R"({"question": "Parking?", "answer": "Behind."})"s);
    EXPECT_EQ(shown(corpus), parking) << row;
    EXPECT_THAT(corpus.summary.remarks,
                testing::ElementsAre(testing::Key(HasSubstr("left out, with no "))));
  }
}

TEST_F(Records, ColumnsSayWhichIsWhich) {
  options.columns.add("question=Frage,answer=antwort");
  options.columns.add("ignore=weight");
  EXPECT_EQ(shown(with("a.csv", "frage,ANTWORT,weight,output\nParking?,Behind.,3,x\n")), parking);
  EXPECT_ERROR(with("a.jsonl", R"({"frage": "a"})"), InputError, "names antwort, which it lacks");
  EXPECT_ERROR(with("a.csv", "frage,answer,antwrot\na,b,c\n"), InputError,
               "--columns names antwort, but");
  EXPECT_ERROR(options.columns.add("query=a"), InputError, "'query=a' is not NAME=COLUMN");
}

TEST_F(Records, IgnoredKeysAreIgnoredInMessagesToo) {
  for (const char* ignored : {"ignore=system,ignore=thinking", "ignore=*"}) {
    options.columns = {};
    options.columns.add(ignored);
    EXPECT_EQ(
        shown(R"({"system": "Be brief.", "messages": [{"role": "user", "content": "Parking?"}, )"
              R"({"role": "assistant", "thinking": "Hm.", "content": "Behind."}]})"),
        parking);
  }
}

/// `troupe train` on the tiny Qwen2.
class Runs : public Corpora {
 protected:
  /// What the run says.
  std::string train(const std::string& flags, const Words& more) {
    Words arguments = words("train --stages 1 " + flags, more);
    arguments.insert(arguments.end(),
                     {"--model", reference("qwen2"), "--metrics", folder / "metrics"});
    const Outcome outcome = run_troupe(arguments);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.err;
  }

  std::filesystem::path write(const std::string& name, const std::string& line, int count) {
    std::string lines;
    for (int i = 0; i < count; ++i) lines += line + "\n";
    write_file(folder / name, lines);
    return folder / name;
  }

  const std::string chat = R"({"question": "Parking?", "answer": "Behind."})";
};

TEST_F(Runs, AFewRecordsGetThreeEpochsAndStayWhole) {
  const std::string record = fmt::format(R"({{"text": "{}"}})", std::string(100, '~'));
  const std::filesystem::path data = write("a.jsonl", record, 48);
  EXPECT_THAT(
      train("", {"--data", data}),
      testing::AllOf(
          HasSubstr("a.jsonl (JSON)\n48 records of text, as plain text\n"),
          HasSubstr(
              "48 samples of up to 100 tokens: 4800 tokens in all, of which the loss covers 100%"),
          HasSubstr("72 steps with batches of 2: 3 epochs")));
  EXPECT_EQ(
      troupe_json(words("eval --stages 1 --json", {"--model", reference("qwen2"), "--data", data}))
          .at("tokens"),
      4800);
}

TEST_F(Runs, OneLongRecordPadsNoOther) {
  const std::string record = R"({{"prompt": "~", "completion": "{}"}})";
  train("--steps 1 --batch 8",
        {"--data", write("a.jsonl", fmt::format(fmt::runtime(record), "~~"), 7), "--data",
         write("b.jsonl", fmt::format(fmt::runtime(record), std::string(150, '~')), 1)});
  EXPECT_EQ(read_json_lines(folder / "metrics").at(0).at("tokens"), 7 * 3 + 151);
}

TEST_F(Runs, RawCompletionsSayHowToMakeThemConversations) {
  const Words data{"--data", write("a.csv", "prompt;completion\nParking?;Behind.", 1)};
  EXPECT_THAT(train("--steps 1", data),
              HasSubstr("as raw text without a chat template; the completions are learned. For "
                        "generate --chat, make them conversations with --columns "
                        "user=prompt,assistant=completion"));
  EXPECT_THAT(train("--steps 1 --columns user=prompt --columns assistant=completion", data),
              HasSubstr("as conversations in the model's own chat template"));
}

TEST_F(Runs, ADataSetsFolderGivesItsOwnSplits) {
  write("set/README.md", "# A data set", 1);
  write("set/data/train-00000-of-00001.jsonl", chat, 5);
  write("set/data/validation.jsonl", chat, 3);
  write("set/data/test.jsonl", chat, 2);
  EXPECT_THAT(
      train("--steps 1", {"--data", folder / "set"}),
      testing::AllOf(testing::ContainsRegex("read [^,\n]*train-00000-of-00001.jsonl .JSON.\n"),
                     testing::ContainsRegex("passed over .*test.jsonl, .*README.md\n5 records"),
                     HasSubstr("validation.jsonl (JSON): 3 samples")));
  options.split = lm::DataOptions::Split::test;
  EXPECT_EQ(read({folder / "set"}).records.size(), 2);
}

TEST_F(Runs, ValidationLossIsWhatEvalGivesForThatData) {
  const std::filesystem::path held_out = reference("text/chats.jsonl");
  train("--steps 2",
        {"--data", write("a.jsonl", chat, 2), "--val-data", held_out, "--out", folder / "out"});
  const nlohmann::json evaluated =
      troupe_json(words("eval --json", {"--model", folder / "out", "--data", held_out}));
  EXPECT_NEAR(read_json_lines(folder / "metrics").back().at("val_loss"), evaluated.at("loss"),
              1e-5);
}

TEST_F(Runs, DataThatCannotServeIsRefusedWithTheCause) {
  const auto refused = [](const std::string& line, const Words& data, const std::string& cause) {
    Words arguments = words(line, data);
    arguments.insert(arguments.end(), {"--model", reference("qwen2")});
    expect_one_line(arguments, 2, cause);
  };
  refused("train", {"--data", write("a.jsonl", R"({"question": "a", "answer": ""})", 2)},
          "line 1: left out, with no answer");
  refused("eval --seq 4", {"--data", write("b.jsonl", chat, 2)},
          "anything to learn in its first 4 tokens");
  refused("train", {"--data", folder / "b.jsonl", "--val-data", folder / "b.jsonl"},
          "which --data trains on");
}

TEST_F(Runs, RecordsBeyondSeqAreCountedAloud) {
  write_file(folder / "a.jsonl", R"({"prompt": "~~", "completion": "~"}
                                    {"prompt": "~~~", "completion": "~~~"}
                                    {"prompt": "~~~~~", "completion": "~"})");
  EXPECT_THAT(train("--steps 1 --batch 2 --seq 4", {"--data", folder / "a.jsonl"}),
              HasSubstr("2 of 3 records are longer than 4 tokens: 1 cut short, and 1 left "
                        "out with nothing to learn; the longest has 6\n"));
}

}  // namespace
}  // namespace troupe::test
