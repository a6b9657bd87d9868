// What tensors do apart from arithmetic: types, views, edge cases, changes in place and errors.

#include <bit>
#include <cmath>
#include <vector>

#include <gtest/gtest.h>

#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

using enum DType;

/// 0, 1, 2 and so on, in f32.
Tensor counting(const Shape& shape) { return arange(shape.product()).to(f32).view(shape); }

TEST(Types, TensorsPromoteAsInPyTorch) {
  struct Case {
    DType a, b, sum;
  };
  for (const Case& c :
       {Case{boolean, u8, u8}, Case{u8, i32, i32}, Case{i32, i64, i64}, Case{i64, f16, f16},
        Case{f16, bf16, f32}, Case{bf16, bf16, bf16}, Case{bf16, f32, f32}, Case{f32, f64, f64}}) {
    EXPECT_TRUE(same_bits(ones({2}, c.a) + ones({2}, c.b), full({2}, 2, c.sum)));
    EXPECT_EQ(promote(c.b, c.a), c.sum);
  }
}

TEST(Types, NumbersWidenOnlyToAnotherKindOfType) {
  EXPECT_TRUE(same_bits(ones({}, bf16) * 0.5, full({}, 0.5, bf16)));
  EXPECT_TRUE(same_bits(ones({}, u8) + 2, full({}, 3, u8)));
  EXPECT_TRUE(same_bits(ones({}, i64) * 0.5, full({}, 0.5, f32)));
  EXPECT_TRUE(same_bits(ones({}, boolean) + 2, full({}, 3, i64)));
  EXPECT_TRUE(same_bits(ones({}, boolean) + true, ones({}, boolean)));
}

TEST(Types, LargeIntegersStayExact) {
  constexpr int64_t large = (int64_t{1} << 60) + 1;
  const Tensor x = tensor({large, large + 1});
  EXPECT_EQ(sum(x).item<int64_t>(), 2 * large + 1);
  EXPECT_EQ(argmax(x).item<int64_t>(), 1);
  EXPECT_TRUE(same_bits(x == large, tensor({true, false})));
  EXPECT_TRUE(same_bits(masked_fill(x, x != large, 0.0), tensor({large, int64_t{0}})));
}

TEST(Types, IntegersWrapAround) {
  EXPECT_EQ((full({}, 250, u8) + 10).item<int>(), 4);
  EXPECT_EQ((tensor({INT64_MAX}) + 1).item<int64_t>(), INT64_MIN);
}

TEST(Types, FloatsTruncateAndSaturateAsIntegers) {
  EXPECT_EQ(tensor({-1.9F, 1.9F, 1e30F, -INFINITY}).to_vector<int64_t>(),
            (std::vector<int64_t>{-1, 1, INT64_MAX, INT64_MIN}));
}

TEST(Types, WhateverIsNotZeroIsTrue) {
  EXPECT_EQ(tensor({0.F, 0.25F, NAN}).to_vector<bool>(), (std::vector{false, true, true}));
  const std::vector bytes{std::byte{0}, std::byte{2}};
  EXPECT_TRUE(same_bits(from_bytes(bytes, {2}, boolean), tensor({false, true})));
}

TEST(Types, HalfRoundsToTheNearestEven) {
  const Tensor x = tensor({2049.F, 2051.F, 2049.01F, 65519.F, 65520.F, 0x1p-25F, 0x1.8p-24F});
  EXPECT_EQ(x.to(f16).to_vector<float>(),
            (std::vector{2048.F, 2052.F, 2050.F, 65504.F, INFINITY, 0.F, 0x1p-23F}));
}

TEST(Types, BFloat16RoundsToTheNearestEven) {
  EXPECT_EQ(tensor({257.F, 259.F, -257.01F, 3.4e38F}).to(bf16).to_vector<float>(),
            (std::vector{256.F, 260.F, -258.F, INFINITY}));
}

TEST(Types, NaNSurvivesRoundingWhateverItsPayload) {
  for (const uint32_t bits : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(static_cast<float>(BFloat16(std::bit_cast<float>(bits)))));
    EXPECT_TRUE(std::isnan(static_cast<float>(Half(std::bit_cast<float>(bits)))));
  }
}

TEST(Types, SixteenBitReductionsAddInSinglePrecision) {
  const Tensor x = full({4096}, 32, f16);
  EXPECT_EQ(sum(x.to(bf16)).item(), 131072);
  EXPECT_EQ(mean(x).item(), 32);
  EXPECT_EQ(norm(x).item(), 2048);
  EXPECT_EQ(stddev(tensor({-300.F, 0.F, 300.F}).to(f16)).item(), 300);
  EXPECT_EQ(nll_loss(-x.unsqueeze(1), zeros({4096}, i64)).item(), 32);
}

TEST(Views, ShareMemoryWhereCopiesDoNot) {
  const Tensor x = zeros({2, 3});
  x.transpose()[2].copy_(1);
  x.reshape({6})[0].copy_(2);
  split(x, {1, 1})[1] += 10;
  x.clone().copy_(7);
  x.transpose().reshape({6}).copy_(7);
  EXPECT_TRUE(same_bits(x, tensor({2.F, 0.F, 1.F, 10.F, 10.F, 11.F}, {2, 3})));
  EXPECT_TRUE(x.contiguous().is(x));
  EXPECT_TRUE(x.to(f32).is(x));
}

TEST(Views, SplitAndMergeDimensionsThatAreEvenlySpaced) {
  const Tensor x = counting({4, 3, 10}).slice(2, 1, 9, 2);
  for (const Shape& shape : {Shape{12, 4}, Shape{2, 6, 2, 2}, Shape{1, 12, 1, 4, 1}}) {
    EXPECT_TRUE(same_bits(x.view(shape), x.clone().view(shape)));
  }
  EXPECT_ERROR(x.view({4, 12}), ShapeError, "has no view as (4, 12); use reshape");
}

TEST(Views, CannotReachOutsideTheirStorage) {
  const auto storage = zeros({6}).storage();
  EXPECT_EQ(Tensor(storage, f32, {2, 2}, {3, 1}, 1).numel(), 4);
  EXPECT_ERROR(Tensor(storage, f32, {2, 2}, {3, 1}, 2), ShapeError, "does not fit 6 elements");
  EXPECT_ERROR(Tensor(storage, f64, {4}, {1}), ShapeError, "does not fit 3 elements");
  EXPECT_ERROR(Tensor(storage, f32, {2}, {-1}, 3), ShapeError, "does not fit");
  EXPECT_ERROR(Tensor(storage, f32, {5}, {int64_t{1} << 62}), ShapeError, "does not fit");
}

TEST(EmptyTensors, PassThroughOperationsAndBack) {
  const Tensor x = zeros({0, 3}).requires_grad_();
  const Tensor weight = ones({4, 3}).requires_grad_();
  const Tensor logits = softmax(linear(layer_norm(gelu(x + 1)), weight), 0);
  const Tensor loss = cross_entropy(logits, zeros({0}, i64), Reduce::sum);
  loss.backward();
  EXPECT_TRUE(same_bits(loss, zeros({})));
  EXPECT_TRUE(same_bits(x.grad(), zeros({0, 3})));
  EXPECT_TRUE(same_bits(weight.grad(), zeros({4, 3})));
  EXPECT_TRUE(same_bits(cat({x, weight}), weight));
  EXPECT_TRUE(same_bits(embedding(zeros({2, 0}, i64), weight), zeros({2, 0, 3})));
}

TEST(EmptyTensors, ReduceToTheIdentity) {
  const Tensor x = zeros({2, 0});
  EXPECT_TRUE(same_bits(sum(x, 1), zeros({2})));
  EXPECT_TRUE(same_bits(matmul(x, x.transpose()), zeros({2, 2})));
  EXPECT_TRUE(same_bits(logsumexp(x, 1), full({2}, -INFINITY)));
  EXPECT_TRUE(all(x).item<bool>());
  EXPECT_FALSE(any(x).item<bool>());
  EXPECT_TRUE(std::isnan(mean(x).item()));
  EXPECT_ERROR(max(x, 1), ShapeError, "max: (2, 0) has nothing to choose from");
  const Tensor none = zeros({1, 1, 0, 3});
  EXPECT_TRUE(same_bits(attention(ones({1, 1, 2, 3}), none, none), zeros({1, 1, 2, 3})));
}

TEST(ZeroDimensionalTensors, HoldOneElement) {
  const Tensor x = full({}, 3);
  EXPECT_EQ(x.numel(), 1);
  EXPECT_TRUE(same_bits(max(x * x), full({}, 9)));
  EXPECT_TRUE(same_bits(stack({x, x}), tensor({3.F, 3.F})));
  EXPECT_TRUE(same_bits(x.flatten(), tensor({3.F})));
  EXPECT_ERROR(x[0], ShapeError, "select: there is no dimension 0 among 0");
}

TEST(Creation, ArangeStopsBeforeItsEndWithAnyStep) {
  EXPECT_EQ(arange(3, 3).numel(), 0);
  EXPECT_EQ(arange(0, 5, -1).numel(), 0);
  EXPECT_EQ(arange(0, 6, 3).to_vector<int>(), (std::vector{0, 3}));
  EXPECT_EQ(arange(2, 10, INT64_MAX).to_vector<int>(), (std::vector{2}));
  EXPECT_ERROR(arange(INT64_MIN, INT64_MAX), ShapeError, "too many elements");
  EXPECT_ERROR(arange(0, 1, 0), ShapeError, "arange: the step is 0");
}

TEST(Comparison, NaNIsBothExtremesAndEqualsNothing) {
  const Tensor x = tensor({1.F, NAN, INFINITY, NAN});
  EXPECT_EQ(argmax(x).item(), 1);
  EXPECT_EQ(argmin(x).item(), 1);
  EXPECT_TRUE(same_bits(isnan(maximum(x, 2)), isnan(x)));
  EXPECT_TRUE(same_bits(isnan(minimum(2, x)), isnan(x)));
  EXPECT_FALSE(equal(x, x));
  EXPECT_FALSE(allclose(x, x));
}

TEST(Comparison, EqualAndAllcloseLookAtShapesAndElements) {
  const Tensor x = tensor({1.F, INFINITY});
  EXPECT_TRUE(equal(x, x.to(f64)));
  EXPECT_FALSE(equal(x, x.unsqueeze(0)));
  EXPECT_TRUE(allclose(x * 1.001, x, 1e-2));
  EXPECT_FALSE(allclose(x * 1.001, x, 1e-4));
  EXPECT_FALSE(allclose(ones({2}), x));
}

TEST(InPlace, OperatorsBroadcastAndKeepTheTargetsType) {
  const Tensor x = zeros({2, 2}, bf16);
  x += tensor({3.0, 5.0});
  x -= 1;
  x *= tensor({1, 3}, {2, 1});
  x /= 4;
  EXPECT_TRUE(same_bits(x, tensor({0.5, 1.0, 1.5, 3.0}, {2, 2}).to(bf16)));
}

TEST(InPlace, OverlappingSourceIsReadBeforeItChanges) {
  const Tensor line = counting({5000});
  line.slice(0, 1) += line.slice(0, 0, -1);
  EXPECT_TRUE(same_bits(line.slice(0, 1), 2 * counting({4999}) + 1));

  const Tensor square = counting({3, 3});
  square.copy_(square.transpose());
  EXPECT_TRUE(same_bits(square, counting({3, 3}).transpose()));
  square -= square[0];
  EXPECT_TRUE(same_bits(square, counting({3, 1}).expand({3, 3})));
}

TEST(InPlace, ChangeThatDoesNotFitIsRefused) {
  EXPECT_ERROR(zeros({3}) += zeros({2, 3}), ShapeError, "+=: (2, 3) does not broadcast to (3)");
  EXPECT_ERROR(zeros({1}).expand({3}).copy_(1), ShapeError, "expanded tensor share memory");
  EXPECT_ERROR(zeros({3}, i64) /= 2, TypeError, "/=: the result is f32, which i64 cannot hold");
  EXPECT_ERROR(zeros({3}, boolean) += 2, TypeError, "the result is i64, which bool cannot hold");
}

TEST(InPlace, TensorThatRequiresAGradientChangesOnlyUnderNoGrad) {
  const Tensor x = ones({2}).requires_grad_();
  EXPECT_ERROR(x += 1, Error, "open a NoGrad scope");
  EXPECT_ERROR(zeros({2}).copy_(x), Error, "open a NoGrad scope");
  EXPECT_ERROR(normal_(x, 0, 1), Error, "open a NoGrad scope");
  const NoGrad no_grad;
  EXPECT_TRUE(same_bits(x += 1, full({2}, 2)));
}

TEST(InPlace, SetDataReachesEveryHandle) {
  const Tensors handles(2, zeros({2}));
  handles[0].set_data(arange(3));
  EXPECT_TRUE(same_bits(handles[1], arange(3)));
}

TEST(Text, TensorShowsItsTypeShapeAndFirstElements) {
  EXPECT_EQ(to_string(counting({2, 2}).transpose() / 2), "f32(2, 2) [0, 1, 0.5, 1.5]");
  EXPECT_EQ(fmt::format("{}", tensor({true, false})), "bool(2) [1, 0]");
  EXPECT_TRUE(to_string(arange(100)).ends_with("14, 15, ...]"));
  EXPECT_EQ(to_string(Tensor()), "undefined");
}

TEST(Text, ControlCharactersAreSpelledOut) {
  EXPECT_EQ(printable("a\n\x1b[0m\x7f é"), "a\\x0a\\x1b[0m\\x7f é");
}

TEST(Errors, ShapesThatCannotExistAreRefused) {
  EXPECT_ERROR(zeros({2, -3}), ShapeError, "(2, -3) has a negative size");
  EXPECT_ERROR(zeros({1 << 30, 1 << 30, 1 << 30, 0}), ShapeError, "too many elements");
  EXPECT_ERROR(zeros({1, 1, 1, 1, 1, 1, 1, 1}).unsqueeze(0), ShapeError, "at most 8 dimensions");
  EXPECT_ERROR(tensor({1, 2, 3}, {2, 2}), ShapeError, "the 3 elements of (3) do not make (2, 2)");
  EXPECT_ERROR(from_bytes({}, {2}, f32), ShapeError, "0 bytes do not make f32(2)");
}

TEST(Errors, ViewsGiveTheOperationAndTheShape) {
  const Tensor x = zeros({2, 3});
  EXPECT_ERROR(x.reshape({4, -1}), ShapeError, "reshape: the 6 elements of (2, 3) do not make");
  EXPECT_ERROR(x.permute({1, 1}), ShapeError, "permute: (1, 1) does not list each dimension");
  EXPECT_ERROR(x.transpose(0, 2), ShapeError, "transpose: there is no dimension 2 among 2");
  EXPECT_ERROR(x.flatten(1, 0), ShapeError, "flatten: dimension 1 comes after 0");
  EXPECT_ERROR(x.expand({4, 3}), ShapeError, "expand: (2, 3) does not broadcast to (4, 3)");
  EXPECT_ERROR(x.slice(0, 0, 2, 0), ShapeError, "slice: the step is 0");
  EXPECT_ERROR(x.narrow(1, 2, 2), ShapeError, "narrow: dimension 1 of (2, 3) has no 2 entries");
  EXPECT_ERROR(x[-3], ShapeError, "select: dimension 0 of (2, 3) has no entry -3");
  EXPECT_ERROR(x.item(), ShapeError, "item: the shape (2, 3) is not one element");
}

TEST(Errors, OperationsGiveTheirNameAndTheShapes) {
  const Tensor x = zeros({2, 3});
  const Tensor y = zeros({2, 4});
  EXPECT_ERROR(x * y, ShapeError, "mul: the shapes (2, 3) and (2, 4) do not broadcast");
  EXPECT_ERROR(matmul(x, y), ShapeError, "matmul: (2, 3) and (2, 4) do not multiply");
  EXPECT_ERROR(linear(x, y), ShapeError, "linear: (2, 3) does not fit the weight (2, 4)");
  EXPECT_ERROR(linear(x, x, y[0]), ShapeError, "linear: the bias (4) does not fit");
  EXPECT_ERROR(sum(x, {1, -1}), ShapeError, "sum: (1, -1) lists a dimension twice");
  EXPECT_ERROR(cat({x, y}), ShapeError, "cat: (2, 3) and (2, 4) differ outside dimension 0");
  EXPECT_ERROR(stack({x, y}), ShapeError, "stack: (2, 3) and (2, 4) differ");
  EXPECT_ERROR(split(x, {1, 1}, 1), ShapeError, "do not add up to dimension 1 of (2, 3)");
  EXPECT_ERROR(chunk(x, 0), ShapeError, "chunk: the count is 0");
  EXPECT_ERROR(gather(x, 0, y.to(i64)), ShapeError, "gather: the index (2, 4) does not fit (2, 3)");
  EXPECT_ERROR(tril(x[0]), ShapeError, "tril: (3) is not a matrix");
  EXPECT_ERROR(layer_norm(x, y[0]), ShapeError, "layer_norm: a weight or bias (4) does not fit");
  EXPECT_ERROR(mse_loss(x, x[0]), ShapeError, "mse_loss: (2, 3) and the target (3) differ");
  EXPECT_ERROR(cross_entropy(x, arange(3)), ShapeError, "the targets (3) do not fit (2, 3)");
  EXPECT_ERROR(attention(x, x, y), ShapeError, "attention: query (2, 3), key (2, 3) and value");

  const Tensor heads = zeros({1, 1, 2, 3});
  const Tensor one_key = heads.slice(2, 1);
  EXPECT_ERROR(attention(heads, one_key, one_key, {.causal = true}), ShapeError,
               "attention: 2 causal queries need as many keys, not 1");
  EXPECT_ERROR(attention(heads, heads, heads, {.mask = y}), ShapeError,
               "(2, 4) does not broadcast to (1, 1, 2, 2)");
}

TEST(Errors, IndicesOutsideTheirRangeAreRefused) {
  const Tensor x = zeros({2, 3});
  EXPECT_ERROR(embedding(tensor({0, 2}), x), ShapeError, "the index 2 is outside [0, 2)");
  EXPECT_ERROR(index_select(x, 1, tensor({-1})), ShapeError, "the index -1 is outside [0, 3)");
  EXPECT_ERROR(one_hot(tensor({0}), 0), ShapeError, "the index 0 is outside [0, 0)");
  EXPECT_ERROR(cross_entropy(x, tensor({0, 3})), ShapeError, "3 is outside [0, 3)");
  EXPECT_ERROR(cross_entropy(x.to(f64), tensor({0, -1})), ShapeError, "-1 is outside [0, 3)");
}

TEST(Errors, WrongTypesAndSettingsAreNamed) {
  const Tensor x = zeros({2, 2});
  EXPECT_ERROR(matmul(x, x.to(f64)), TypeError, "matmul: one tensor is f32 and another f64");
  EXPECT_ERROR(mean(arange(3)), TypeError, "mean: i64 is not floating point");
  EXPECT_ERROR(where(x, 1, 0), TypeError, "where: the condition is f32, not bool");
  EXPECT_ERROR(embedding(x, x), TypeError, "embedding: indices are i64 or i32, not f32");
  EXPECT_ERROR(x.data<double>(), TypeError, "the tensor holds f32, not f64");
  EXPECT_ERROR(huber_loss(x, x, Reduce::sum, 0), InputError, "huber_loss: delta is 0");
  EXPECT_ERROR(x + Tensor(), Error, "the tensor is undefined");
}

}  // namespace
}  // namespace troupe::test
