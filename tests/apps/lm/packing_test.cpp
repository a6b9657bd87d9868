// Records end to end: dealing them, and a loss that needs no padding and no whole logits.

#include "corpora.hpp"
#include "ends/chunked_loss.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/lm/samples.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

using testing::ElementsAre;

lm::Ids row(const Batch& batch) { return batch.tensor().to_vector<int64_t>(); }

TEST(Deal, EvensOutTheCostsAndPutsTheCheapestAtTheEnds) {
  EXPECT_THAT(lm::deal({1, 9, 2, 3, 4, 1}, 3),
              ElementsAre(ElementsAre(3, 2), ElementsAre(1), ElementsAre(4, 0, 5)));
  EXPECT_THAT(lm::deal({0, 0}, 8), ElementsAre(ElementsAre(0), ElementsAre(1)));
}

TEST_F(Corpora, SamplesEndAtTheirLastLabel) {
  const lm::Corpus corpus = with("a.jsonl", R"({"prompt": "ab", "completion": "c"}
                                               {"prompt": "abc", "completion": "def"}
                                               {"prompt": "abcde", "completion": "f"}
                                               {"text": "uvwxyz"})");
  const lm::Samples samples(corpus, {4, 4});
  ASSERT_EQ(samples.size(), 4);
  EXPECT_EQ(row(samples.get(0).input), lm::Ids({'a', 'b', 'c'}));
  EXPECT_EQ(row(samples.get(0).target), lm::Ids({ignore_index, 'c', 0}));
  EXPECT_EQ(row(samples.get(1).target), lm::Ids({ignore_index, ignore_index, 'd', 'e'}));
  EXPECT_EQ(row(samples.get(2).target), lm::Ids({'v', 'w', 'x', 'y'}));
  EXPECT_EQ(row(samples.get(3).target), lm::Ids({'z', 0}));
  EXPECT_EQ(samples.total_work().tokens, 3 + 4 + 4 + 2);
  EXPECT_EQ(corpus.split(0.25).second.tokens(), 7);
}

TEST_F(Corpora, AStopTokenCanBeTaughtAfterTheLastTurn) {
  const lm::Samples samples(with("a.jsonl", R"({"prompt": "a", "completion": "b"})"), {9, 9},
                            lm::StopAfter{.turn_end = 0, .stop = 7});
  EXPECT_EQ(row(samples.get(0).input), lm::Ids({'a', 'b', 0}));
  EXPECT_EQ(row(samples.get(0).target), lm::Ids({'b', 0, 7}));
}

TEST_F(Corpora, PackingChangesNoRecordsLoss) {
  for (const std::string family : {"gpt2", "llama", "qwen2"}) {
    const Words records{R"({"prompt": "AB", "completion": "CDEFGHI"})", R"({"text": "QRS"})",
                        R"({"prompt": "JKLMNO", "completion": "P"})"};
    const auto total_loss = [&](const std::string& lines) {
      write_file(folder / "a.jsonl", lines);
      const nlohmann::json result = troupe_json(words(
          "eval --stages 1 --json", {"--model", reference(family), "--data", folder / "a.jsonl"}));
      return result.at("loss").get<double>() * result.at("tokens").get<double>();
    };
    constexpr int copies = 10;  // So that each microbatch has several records.
    double apart = 0;
    std::string together;
    for (const std::string& record : records) {
      apart += total_loss(record);
      for (int i = 0; i < copies; ++i) together += record + "\n";
    }
    EXPECT_NEAR(total_loss(together) / copies, apart, 1e-4) << family;
  }
}

TEST_F(Corpora, SplittingAnAdaptersRunOnConversationsChangesNoBit) {
  const auto weights_under = [&](const std::string& layout) {
    troupe_json(
        words("train --steps 4 --batch 3 --microbatches 2 --lora-rank 2 --dropout 0.1 "
              "--chat-template chatml --overwrite " +
                  layout,
              {"--model", reference("qwen2"), "--data", reference("text/chats.jsonl"), "--out",
               folder / "out"}));
    return read_file(folder / "out/adapter_model.safetensors");
  };
  const std::string whole = weights_under("--stages 1");
  EXPECT_TRUE(whole == weights_under("--stages 3 --schedule zb-h1 --recompute always"));
  EXPECT_TRUE(whole == weights_under("--stages 2 --schedule gpipe --graphs"));
}

TEST(DeviceChunkedLoss, IsTheWholeLossWithoutTheWholeLogits) {
  manual_seed(1);
  const Tensor labels = randint(0, 50, {23}).to(test_device());
  const Tensor hidden = randn({23, 6}, test_device());
  const Tensor weight = randn({50, 6}, test_device());
  const Tensor bias = randn({1}, test_device());
  for (const bool is_frozen : {false, true}) {
    int64_t most_rows = 0;
    const auto differentiate = [&](int64_t chunk_rows) {
      const Tensor x = hidden.detach().requires_grad_();
      const Tensor w = weight.detach().requires_grad_(!is_frozen);
      const Tensor b = bias.detach().requires_grad_();
      most_rows = 0;
      const auto logits = [&, w, b](const Tensor& rows) {
        most_rows = std::max(most_rows, rows.size(0));
        return linear(rows * b, w);
      };
      const Tensor loss = lm::chunked_cross_entropy(x, labels, logits, {w, b}, chunk_rows);
      (0.25 * loss).backward();
      return Tensors{loss, x.grad(), b.grad(), is_frozen ? w : w.grad()};
    };
    const Tensors whole = differentiate(23);
    for (size_t i = 0; const Tensor& chunked : differentiate(5)) {
      EXPECT_TRUE(close(chunked, whole[i++], 1e-5, 1e-5)) << i;
    }
    EXPECT_EQ(most_rows, 5);
  }
}

}  // namespace
}  // namespace troupe::test
