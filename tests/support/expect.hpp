#pragma once

#include <exception>
#include <string_view>

#include <gtest/gtest.h>

#include "troupe/tensor/error.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe::test {

/// Whether the types, the shapes and the bits of all elements are the same. Strides may differ.
testing::AssertionResult same_bits(const Tensor& actual, const Tensor& expected);

/// Whether the shapes are the same, and each element is within `atol + rtol * |expected|`. The
/// types may differ. An infinity is close only to itself, and NaN to nothing.
testing::AssertionResult close(const Tensor& actual, const Tensor& expected, double rtol = 1e-5,
                               double atol = 1e-6);

/// Whether the exception being handled has `text` in its message.
testing::AssertionResult current_error_says(std::string_view text);

template <class ErrorType>
testing::AssertionResult throws(const auto& action, std::string_view text) {
  try {
    action();
  } catch (const ErrorType&) {
    return current_error_says(text);
  } catch (...) {
    return testing::AssertionFailure() << "it throws another type: " << current_error();
  }
  return testing::AssertionFailure() << "it throws nothing";
}

}  // namespace troupe::test

/// Expects `statement` to throw an `ErrorType` that has `text` in its message.
#define EXPECT_ERROR(statement, ErrorType, text) \
  EXPECT_TRUE(::troupe::test::throws<ErrorType>([&] { statement; }, text))
