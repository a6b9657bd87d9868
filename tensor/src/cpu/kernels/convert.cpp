#include <algorithm>
#include <cstring>
#include <type_traits>

#include "cpu/gemm/gemm.hpp"
#include "cpu/simd/simd.hpp"
#include "cpu/walk.hpp"
#include "troupe/tensor/formulas.hpp"

namespace troupe::cpu {
namespace {

using formulas::cast;

template <class To, class From>
void convert_as(Line to, Line from, int64_t count) {
  if (to.stride == 1 && from.stride == 0) {
    std::fill_n(&to.at<To>(0), count, cast<To>(from.at<From>(0)));
  } else if (std::is_same_v<To, From> && to.stride == 1 && from.stride == 1) {
    std::memmove(to.data, from.data, count * sizeof(To));
  } else {
    for (int64_t i = 0; i < count; ++i) to.at<To>(i) = cast<To>(from.at<From>(i));
  }
}

/// Converts with vector instructions, and returns true, if it knows the types and the layouts.
bool convert_vectors(Line to, Line from, int64_t count) {
  if (to.stride != 1 || from.stride != 1) return false;
  if (to.dtype == DType::bf16 && from.dtype == DType::f32) {
    simd().to_bf16(&to.at<BFloat16>(0), &from.at<float>(0), count);
    return true;
  }
  if (to.dtype != DType::f32 || (from.dtype != DType::bf16 && from.dtype != DType::f16))
    return false;
  Factor line;
  line.data = from.data;
  line.dtype = from.dtype;
  line.rows = 1;
  line.columns = count;
  widen({&to.at<float>(0), 1, count, count}, line);
  return true;
}

}  // namespace

void convert(Line to, Line from, int64_t count) {
  if (convert_vectors(to, from, count)) return;
  visit(to.dtype, [&]<class To>(To) {
    visit(from.dtype, [&]<class From>(From) { convert_as<To, From>(to, from, count); });
  });
}

}  // namespace troupe::cpu
