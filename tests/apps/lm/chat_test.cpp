// Chat templates: which tokens are learned, and what a tuned model is saved with.

#include "corpora.hpp"
#include "support/expect.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;

/// The user and the assistant in turn.
std::string conversation(const Words& contents) {
  json messages;
  for (const std::string& content : contents) {
    messages.push_back(
        {{"role", messages.size() % 2 == 0 ? "user" : "assistant"}, {"content", content}});
  }
  return json{{"messages", messages}}.dump();
}

class Templates : public Corpora {
 protected:
  Templates() { use_model("qwen2"); }

  /// `turn` writes the message `m`, and `opening` begins the assistant's next.
  void use_turns(const std::string& turn, const std::string& opening) {
    format.chat = {"mine.jinja", "{% for m in messages %}" + turn +
                                     "{% endfor %}{% if add_generation_prompt %}" + opening +
                                     "{% endif %}"};
  }
};

TEST_F(Templates, IdsAndLabelsAreThoseOfTransformers) {
  for (const std::string family : {"llama", "qwen2"}) {
    use_model(family);
    const lm::Corpus corpus = read({reference("text/chats.jsonl")});
    const json expected = read_json(reference(family) / "expected.json");
    EXPECT_EQ(ids_of(corpus.ids), expected.at("chat_ids").get<lm::Ids>()) << family;
    EXPECT_EQ(ids_of(corpus.labels), expected.at("chat_labels").get<lm::Ids>()) << family;
  }
}

TEST_F(Templates, TheModelsOwnTextIsUsedHoweverMuchItResemblesChatml) {
  use_turns(
      "<|im_start|>{{ 'guide' if m.role == 'assistant' else m.role }}\n{{ m.content }}<|im_end|>\n",
      "<|im_start|>guide\n");
  std::filesystem::copy(reference("qwen2"), folder / "model");
  write_file(folder / "model/chat_template.jinja", format.chat.source);
  format = lm::TextFormat::read(folder / "model");
  EXPECT_EQ(shown(conversation({"a", "b"})),
            "<|im_start|>user\na<|im_end|>\n<|im_start|>guide\n«b<|im_end|>»\n");
  EXPECT_EQ(format.chat_prompt({{"user", "a"}}),
            "<|im_start|>user\na<|im_end|>\n<|im_start|>guide\n");

  write_file(folder / "model/chat_template.jinja", "");
  EXPECT_ERROR(lm::TextFormat::read(folder / "model"), InputError, "chat_template.jinja is empty");
}

TEST_F(Templates, AConversationIsTokenizedWhole) {
  use_turns("{{ m.role }}: {{ m.content }}<|im_end|>", "assistant: ");
  const lm::Ids whole = format.tokenizer.encode("user: a<|im_end|>assistant: the<|im_end|>");
  ASSERT_LT(whole.size(), format.tokenizer.encode("user: a<|im_end|>assistant: ").size() +
                              format.tokenizer.encode("the<|im_end|>").size());
  const lm::Corpus corpus = with("a.jsonl", conversation({"a", "the"}));
  EXPECT_EQ(ids_of(corpus.ids), whole);
  EXPECT_EQ(shown(corpus), "user: a<|im_end|>assistant:« the<|im_end|>»");
  EXPECT_EQ(ids_of(with("a.jsonl", conversation({"a", " \n the"})).ids),
            format.tokenizer.encode("user: a<|im_end|>assistant:  \n the<|im_end|>"));
}

TEST_F(Templates, TurnEndsAtATokenThatSwallowsTheSpaceAfterIt) {
  format.tokenizer = lm::Tokenizer::read(reference("bpe/llama2.json"));
  options.vocabulary = format.tokenizer.size();
  format.eos = format.tokenizer.id_of("</s>");
  format.named_stops = {format.required_eos()};
  use_turns(
      "<s>{% if m.role == 'user' %}{{ m.content }}<right>\n{% else %}{% generation %}"
      "{{ m.content }}<right>\n{% endgeneration %}{% endif %}",
      "<s>");
  EXPECT_EQ(shown(conversation({"a", "the", "c", "the"})),
            "<s> a<right><s>« the<right>»<s> c<right><s>« the<right>»");
}

TEST_F(Templates, AnswersAreFoundWhereEarlierReasoningIsDropped) {
  use_turns(
      "{{ m.role[0] }}:{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>",
      "a:");
  const lm::Corpus corpus =
      with("a.jsonl", conversation({"1", "<think>x</think>2", "3", "<think>y</think>4"}));
  EXPECT_EQ(shown(corpus),
            "u:1<|im_end|>a:«2<|im_end|>»u:3<|im_end|>a:«<think>y</think>4<|im_end|>»");
  EXPECT_TRUE(
      corpus.summary.remarks.contains("the chat template leaves out earlier turns' reasoning"));
}

TEST_F(Templates, AnswersAreFoundWhereTheLastQuestionIsWrittenDifferently) {
  use_turns(
      "{% if m.role == 'user' %}[{{ 'Note!' if loop.revindex <= 2 }}{{ m.content }}]"
      "{% else %}{{ m.content }}{{ eos_token }}{% endif %}",
      "");
  EXPECT_EQ(shown(conversation({"1", "1", "1", "1"})), "[1]«1<|im_end|>»[Note!1]«1<|im_end|>»");
}

TEST_F(Templates, TurnsAreFoundWhereTheLastMessageEndsDifferently) {
  use_turns("<{{ m.role }}>{{ m.content }}{{ '.' if loop.last else '(more)' }}<|im_end|>",
            "<assistant>");
  EXPECT_EQ(shown(conversation({"1", "2", "3", "4"})),
            "<user>1(more)<|im_end|><assistant>«2(more)<|im_end|>»"
            "<user>3(more)<|im_end|><assistant>«4.<|im_end|>»");
}

TEST_F(Templates, TurnsAreFoundWhereOnlyTheLastQuestionIsClosed) {
  use_turns("<{{ m.role }}>{{ m.content }}{{ '<|im_end|>' if loop.last or m.role != 'user' }}",
            "<assistant>");
  EXPECT_EQ(shown(conversation({"1", "2"})), "<user>1<assistant>«2<|im_end|>»");
}

TEST_F(Templates, AMessageGetsTheSpellingThatTheTemplateKnows) {
  use_turns(
      "{{ m.thinking }}|{{ m.content }}|{% for call in m.tool_calls %}"
      "{{ call.function.name + call.function.arguments }}{% endfor %}<|im_end|>",
      "");
  EXPECT_EQ(
      shown(
          R"({"messages": [{"role": "user", "content": "1"}, {"role": "assistant", "content": null, )"
          R"("reasoning_content": "Hm", "tool_calls": [{"name": "f", "arguments": {"a": 2}}]}]})"),
      R"(|1|<|im_end|>«Hm||f{"a":2}<|im_end|>»)");
}

TEST_F(Templates, GenerationBlocksDecideWhatIsLearned) {
  use_turns(
      "{% if m.role == 'user' %}{{ m.content }}{% else %}|{% generation %}~{{ m.content }}"
      "<|im_end|>\n{% endgeneration %}{% endif %}",
      "|~");
  EXPECT_EQ(shown(conversation({"1", "2"})), "1|«~2<|im_end|>»\n");
}

TEST_F(Templates, WhatCannotBeRunIsAnErrorWithTheTemplatesLine) {
  use_turns("\n\n{{ raise_exception('no ' + m.role) }}", "");
  EXPECT_ERROR(shown(conversation({"1", "2"})), InputError,
               "a.jsonl, line 1: the chat template mine.jinja, line 3: ");
  write_file(folder / "b.jinja", "\n{% include 'other' %}");
  EXPECT_ERROR(format.use_template(folder / "b.jinja"), InputError, "b.jinja, line 2: ");
  EXPECT_ERROR(format.use_template("chatlm"), InputError, "neither a file, nor one of chatml");
}

TEST_F(Templates, TrainingRefusesDataThatTheTemplateWouldLeaveOut) {
  write_file(folder / "a.jsonl",
             R"({"messages": [{"role": "user", "content": "Open?"}, )"
             R"({"role": "assistant", "content": "", "tool_calls": [{"name": "hours"}]}]})");
  expect_one_line({"train", "--model", reference("qwen2"), "--data", folder / "a.jsonl"}, 2,
                  "line 1: the chat template leaves out tool calls");
}

TEST_F(Templates, TheDateIsTheOneThatIsGiven) {
  write_file(folder / "dated.jinja",
             "{{ strftime_now('%d %b %Y') }}{% for m in messages %}|{{ m.content }}{% endfor %}");
  write_file(folder / "a.jsonl", conversation({"1", "2"}));
  EXPECT_THAT(
      run_troupe(words("tokenize --show --chat-date 2024-02-29",
                       {"--chat-template", folder / "dated.jinja", "--data", folder / "a.jsonl"}))
          .out,
      HasSubstr("29 Feb 2024|1"));
}

/// A model without a template, whose EOS is not ChatML's end of turn.
class BaseModel : public testing::Test {
 protected:
  static constexpr int64_t end_of_text = 500, turn_start = 501, turn_end = 502;

  BaseModel() {
    std::filesystem::copy(reference("qwen2"), base);
    write_file(base / "tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
    patch_json(base / "config.json", {{"eos_token_id", end_of_text}});
    write_file(folder / "a.jsonl", conversation({"Parking?", "No."}));
  }

  void tune(const std::string& flags) const {
    troupe_json(words("train --stages 1 --steps 120 --lr 0.03 " + flags,
                      {"--model", base, "--data", folder / "a.jsonl", "--out", out}));
  }

  static json ask(const std::filesystem::path& model, const std::string& flags,
                  const std::string& prompt) {
    return troupe_json(words("generate --stages 1 --temperature 0 --max-tokens 20 --json " + flags,
                             {"--model", model, "--prompt", prompt}));
  }

  TempDir folder;
  std::filesystem::path base = folder / "base", out = folder / "out";
};

TEST_F(BaseModel, IsSavedWithItsTemplateAndItsStopToken) {
  tune("");
  EXPECT_THAT(read_file(out / "chat_template.jinja"), HasSubstr("<|im_start|>"));
  EXPECT_EQ(read_json(out / "generation_config.json").at("eos_token_id"),
            json::array({turn_end, end_of_text}));
  EXPECT_EQ(read_json(out / "tokenizer_config.json").at("eos_token"), "<|im_end|>");
  EXPECT_EQ(ask(out, "--chat", "Parking?").at("text"), "No.");
}

TEST_F(BaseModel, KeepsTheTemplateThatItWasGiven) {
  tune("--chat-template plain");
  EXPECT_EQ(lm::TextFormat::read(out).chat_prompt({{"user", "a"}}), "User: a\nAssistant:");
  EXPECT_EQ(ask(out, "--chat", "Parking?").at("text"), " No.");
}

TEST_F(BaseModel, AdapterTrainsTheRowsOfTheChatsTokensAndStops) {
  tune("--lora-rank 4");
  EXPECT_EQ(
      read_json(out / "adapter_config.json").at("trainable_token_indices").at("model.embed_tokens"),
      json::array({turn_start, turn_end}));
  const Tensor rows =
      read_safetensors(out / "adapter_model.safetensors")
          .at("base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta")
          .read();
  const auto rows_in = [](const std::filesystem::path& model) {
    return lm::ModelFolder::read(model)
        .weights.at("model.embed_tokens.weight")
        .read()
        .slice(0, turn_start, turn_end + 1)
        .to(DType::f32);
  };
  EXPECT_FALSE(close(rows, rows_in(base), 0, 0.01));
  EXPECT_EQ(ask(out, "--chat", "Parking?").at("text"), "No.");

  troupe_json({"merge", "--model", out, "--out", folder / "merged"});
  EXPECT_TRUE(close(rows_in(folder / "merged"), rows));
  EXPECT_EQ(ask(folder / "merged", "--chat", "Parking?").at("text"), "No.");
}

TEST_F(BaseModel, RowsThatWereNeverTrainedAreRecognized) {
  lm::ModelFolder model = lm::ModelFolder::read(base);
  const Tensor table = model.weights.at("model.embed_tokens.weight").read().clone();
  table[turn_start].copy_(0);
  table[turn_end].copy_(table[505]);
  model.weights["model.embed_tokens.weight"] = LazyTensor::of(table);
  EXPECT_EQ(model.untrained_tokens({end_of_text, turn_start, turn_end}),
            lm::Ids({turn_start, turn_end}));
}

}  // namespace
}  // namespace troupe::test
