#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "cpu/walk.hpp"

namespace troupe::cpu {
namespace {

template <class To, class From>
To cast(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_class_v<From>) {
    return cast<To>(static_cast<float>(x));
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(x));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    constexpr auto bound = static_cast<From>(0x1p63);
    if (std::abs(x) < bound) return static_cast<To>(static_cast<int64_t>(x));
    return static_cast<To>(x > 0 ? INT64_MAX : INT64_MIN);
  } else {
    return static_cast<To>(x);
  }
}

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
