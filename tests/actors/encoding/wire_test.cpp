#include "troupe/actors/wire.hpp"

#include <limits>

#include "support/expect.hpp"
#include "troupe/actors/address.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::test {
namespace {

struct Mixed {
  std::vector<std::optional<std::string>> words;
  std::variant<std::monostate, double, Shape> choice;
  Tensors tensors;
  TROUPE_FIELDS(words, choice, tensors)
};

Mixed mixed() {
  return {{"a", std::nullopt, ""}, Shape{2, 3}, {Tensor(), eye(3).slice(1, 1).requires_grad_()}};
}

TEST(Wire, FloatsArriveBitForBit) {
  using Limits = std::numeric_limits<float>;
  for (const float x : {Limits::infinity(), -Limits::infinity(), Limits::denorm_min(), -0.F,
                        std::bit_cast<float>(0x7FC01234)}) {
    EXPECT_EQ(std::bit_cast<uint32_t>(decode<float>(encode(x))), std::bit_cast<uint32_t>(x));
  }
}

TEST(Wire, NestedValuesArriveWhole) {
  const auto back = decode<Mixed>(encode(mixed()));
  EXPECT_EQ(back.words, mixed().words);
  EXPECT_EQ(back.choice, mixed().choice);
  ASSERT_EQ(back.tensors.size(), 2);
  EXPECT_FALSE(back.tensors[0].defined());
  EXPECT_TRUE(same_bits(back.tensors[1], mixed().tensors[1]));
  EXPECT_TRUE(back.tensors[1].requires_grad());
}

TEST(Wire, EveryTruncationIsRefused) {
  Parcel parcel = encode(mixed());
  EXPECT_ERROR(decode<Mixed>({parcel.body}), Error, "lacks a tensor");
  EXPECT_ERROR(decode<Mixed>({parcel.body + "x", parcel.tensors}), Error, "too many");
  while (!parcel.body.empty()) {
    parcel.body.pop_back();
    EXPECT_ERROR(decode<Mixed>(parcel), Error, "the message");
  }
}

TEST(Wire, FalseLengthIsRefusedBeforeAllocating) {
  EXPECT_ERROR(decode<std::vector<double>>(encode(uint64_t{1} << 60)), Error, "fits");
}

TEST(HostPort, ReadsWhatItWrites) {
  for (const char* text : {"127.0.0.1:7001", "some-host:0", "[::1]:65535"}) {
    EXPECT_EQ(to_string(HostPort::parse(text)), text);
  }
  EXPECT_EQ(to_string(HostPort::parse(" host:1 ")), "host:1");
  for (const char* text : {"", "7001", "host", "host:", ":1", "host:65536", "host:1x", "::1:80"}) {
    EXPECT_ERROR(HostPort::parse(text), InputError, "HOST:PORT");
  }
}

}  // namespace
}  // namespace troupe::test
