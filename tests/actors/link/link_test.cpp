#include "link/link.hpp"

#include <gmock/gmock.h>

#include "link/handshake.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

using actors::Envelope;
using actors::Link;
using actors::Pieces;
using actors::Segment;

/// Two ends whose segments move only when the test says so. The parameter is "in shared memory".
class Links : public testing::TestWithParam<bool> {
 protected:
  struct End {
    std::deque<std::pair<Segment, Pieces>> outbox;
    std::vector<Envelope> delivered;
    std::vector<std::string> refusals;
    std::optional<Link> link;

    void open(std::unique_ptr<actors::Transport> transport) {
      link.emplace(
          std::move(transport),
          [this](Segment s, Pieces p) { outbox.emplace_back(std::move(s), std::move(p)); },
          Link::Recipient{[](const Envelope& envelope) {
                            actors::check_limits(envelope.parcel, 64 << 20);
                            if (envelope.type == "garbage") throw Error("it makes no sense");
                          },
                          [this](const Envelope& envelope) { delivered.push_back(envelope); },
                          [this](const Envelope&, const std::exception_ptr&) {
                            refusals.push_back(current_error());
                          }});
    }

    void send(Envelope envelope) {
      link->send(std::move(envelope));
      pump();
    }

    void pump() {
      while (link->pump()) continue;
    }
  };

  void SetUp() override {
    actors::MemoryOffer offer;
    a.open(GetParam() ? offer_shared_memory(offer) : actors::frame_transport());
    b.open(GetParam() ? accept_shared_memory(offer) : actors::frame_transport());
  }

  static void flush(End& from, End& to) {
    for (auto& [segment, payload] : std::exchange(from.outbox, {}))
      to.link->receive(segment, payload);
    to.pump();
  }

  void settle() {
    while (!a.outbox.empty() || !b.outbox.empty()) {
      flush(a, b);
      flush(b, a);
    }
  }

  End a, b;
};

TEST_P(Links, EnvelopesArriveWholeAndInOrderBothWays) {
  const std::vector<Tensors> contents{{randn({3'000'001}), arange(7)},
                                      {},
                                      {zeros({0, 3}), randn({})},
                                      {randn({1 << 18}), zeros({0})},
                                      {randn({700, 999}) > 0}};
  for (End* end : {&a, &b}) {
    for (int i = 0; const Tensors& tensors : contents)
      end->send({"to", "type", {std::to_string(i++), tensors}});
  }
  settle();
  for (const End* end : {&a, &b}) {
    ASSERT_EQ(end->delivered.size(), contents.size());
    for (size_t i = 0; i < contents.size(); ++i) {
      const Parcel& parcel = end->delivered[i].parcel;
      EXPECT_EQ(parcel.body, std::to_string(i));
      ASSERT_EQ(parcel.tensors.size(), contents[i].size());
      for (size_t t = 0; t < contents[i].size(); ++t)
        EXPECT_TRUE(same_bits(parcel.tensors[t], contents[i][t]));
    }
  }
}

TEST_P(Links, SegmentsThatOvertakeEachOtherArePutInOrder) {
  const Tensors sent{randn({400'000}), randn({3}), randn({70'000})};
  for (const Tensor& x : sent) a.send({"to", "type", {"", {x}}});
  std::ranges::reverse(a.outbox);
  settle();
  ASSERT_EQ(b.delivered.size(), sent.size());
  for (size_t i = 0; i < sent.size(); ++i)
    EXPECT_TRUE(same_bits(b.delivered[i].parcel.tensors[0], sent[i]));
}

TEST_P(Links, SenderStopsAtTheWindowUntilTheReceiverCatchesUp) {
  const Tensor large = ones({16 * actors::chunk_bytes}, DType::u8);
  a.send({"to", "type", {"", {large}}});
  EXPECT_LE(std::ssize(a.outbox) * actors::chunk_bytes, actors::window_bytes);
  EXPECT_EQ(a.outbox.front().second.empty(), GetParam()) << "shared memory leaves frames empty";
  settle();
  EXPECT_EQ(b.delivered.size(), 1);
}

TEST_P(Links, ChunkWithoutAnEnvelopeIsRefused) {
  EXPECT_ERROR(b.link->receive({.chunk = actors::Chunk{}}, {}), Error, "out of order");
}

TEST_P(Links, RefusedEnvelopeAllocatesNothingAndTheNextOneArrives) {
  const Tensor large = empty({65 << 20}, DType::u8);
  const Tensor small = randn({300'000});
  const int64_t before = memory_stats().in_use;
  for (const Envelope& envelope :
       {Envelope{"to", "type", {"", {large}}}, Envelope{"to", "garbage", {"", {small}}}}) {
    a.send(envelope);
    flush(a, b);
    EXPECT_EQ(memory_stats().in_use, before);
    settle();
  }
  a.send({"to", "type", {"", {small}}});
  settle();
  EXPECT_THAT(b.refusals,
              testing::ElementsAre(testing::HasSubstr("past the limit of 67108864 bytes"),
                                   "it makes no sense"));
  ASSERT_EQ(b.delivered.size(), 1);
  EXPECT_TRUE(same_bits(b.delivered[0].parcel.tensors[0], small));
}

TEST_P(Links, ImpossibleLayoutsAreRefused) {
  const std::vector<std::pair<std::vector<actors::TensorLayout>, std::string>> cases{
      {{{DType::f32, {-1}}}, "negative size"},
      {{{DType::f32, {INT64_MAX, 2}}}, "too many elements"},
      {{{DType::f64, {int64_t{1} << 58}}}, "past the limit"},
      {{{DType::u8, {40 << 20}}, {DType::u8, {40 << 20}}}, "past the limit"},
      {{{DType::f32, std::vector<int64_t>(max_rank + 1, 1)}}, "dimensions"},
      {{{std::bit_cast<DType>(uint8_t{200}), {1}}}, "not an element type"},
      {std::vector<actors::TensorLayout>(wire::max_tensors + 1), "65537 tensors"},
  };
  for (uint64_t number = 0; const auto& [layouts, cause] : cases) {
    b.link->receive({actors::EnvelopeHeader{.tensors = layouts}, actors::Chunk{0, true, number++}},
                    {});
    EXPECT_THAT(std::exchange(b.refusals, {}), testing::ElementsAre(testing::HasSubstr(cause)));
  }
  EXPECT_TRUE(b.delivered.empty());
}

TEST_P(Links, ChunkThatDoesNotFitItsEnvelopeIsRefused) {
  const actors::EnvelopeHeader header{.tensors = {{DType::f32, {4}}}};
  EXPECT_ERROR(b.link->receive({header, actors::Chunk{15, true}}, {}), Error, "does not fit");
  EXPECT_ERROR(a.link->receive({header, actors::Chunk{-1, true}}, {}), Error, "claims -1 bytes");
}

INSTANTIATE_TEST_SUITE_P(, Links, testing::Bool());

TEST(SharedMemory, OfferFromAnotherHostIsDeclined) {
  actors::MemoryOffer offer;
  const auto offered = offer_shared_memory(offer);
  offer.name += "-elsewhere";
  EXPECT_EQ(accept_shared_memory(offer), nullptr);
}

TEST(Handshake, NamesWhatDiffersBetweenPrograms) {
  const std::vector<std::string> names{"loss 'a'", "model 'b'"};
  EXPECT_EQ(actors::program_mismatch(names, names), "");
  EXPECT_EQ(actors::program_mismatch(names, {"loss 'a'"}),
            "it runs a different program, which also has the model 'b'");
  EXPECT_EQ(actors::program_mismatch({"model 'b'"}, names),
            "it runs a different program, which lacks the loss 'a'");
  EXPECT_TRUE(
      protocol_mismatch(actors::PeerIdentity{.protocol = 0}).starts_with("it speaks protocol"));
}

}  // namespace
}  // namespace troupe::test
