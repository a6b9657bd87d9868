#include <algorithm>
#include <cstring>
#include <type_traits>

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

}  // namespace

void convert(Line to, Line from, int64_t count) {
  visit(to.dtype, [&]<class To>(To) {
    visit(from.dtype, [&]<class From>(From) { convert_as<To, From>(to, from, count); });
  });
}

}  // namespace troupe::cpu
