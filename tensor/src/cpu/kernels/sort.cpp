#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "troupe/tensor/sort_key.hpp"

namespace troupe::cpu {
namespace {

/// A key and its position. No two of a row are equal, so any sort of them is stable.
using SortEntry = std::pair<uint64_t, int64_t>;

template <class T>
void fill_entries(std::vector<SortEntry>& entries, const Tensor& values, int64_t row,
                  bool descending) {
  const T* first = values.data<T>() + row * values.size(1);
  for (int64_t i = 0; SortEntry & entry : entries) {
    entry = {sort_key(first[i], descending), i};
    ++i;
  }
}

/// A stable sort by one digit of the keys after another, from the lowest. It starts at the lowest
/// bit in which any two keys differ, which for f32 saves the 29 bits that only f64 has.
void radix_sort(std::vector<SortEntry>& entries, std::vector<SortEntry>& spare) {
  constexpr int digit_bits = 9;
  constexpr uint64_t mask = (1 << digit_bits) - 1;
  uint64_t varying = 0;
  for (const SortEntry& entry : entries) varying |= entry.first ^ entries.front().first;
  spare.resize(entries.size());
  for (int shift = std::countr_zero(varying); shift < 64; shift += digit_bits) {
    if ((varying >> shift & mask) == 0) continue;
    std::array<int64_t, mask + 1> places{};
    for (const SortEntry& entry : entries) ++places[entry.first >> shift & mask];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), int64_t{0});
    for (const SortEntry& entry : entries) spare[places[entry.first >> shift & mask]++] = entry;
    entries.swap(spare);
  }
}

/// Puts the first `wanted` entries in order.
void sort_first(std::vector<SortEntry>& entries, int64_t wanted, std::vector<SortEntry>& spare) {
  const int64_t n = std::ssize(entries);
  const auto rest = entries.begin() + wanted;
  if (wanted <= n / 64) {  // Most entries then cost one comparison, with the top of a heap.
    std::partial_sort(entries.begin(), rest, entries.end());
  } else if (n >= 256) {
    radix_sort(entries, spare);
  } else {
    std::nth_element(entries.begin(), rest, entries.end());
    std::sort(entries.begin(), rest);
  }
}

}  // namespace

void argsort(const Tensor& order, const Tensor& values, bool descending) {
  const int64_t n = values.size(1);
  const int64_t wanted = order.size(1);
  auto fill = &fill_entries<int64_t>;
  if (values.dtype() == DType::f32) fill = &fill_entries<float>;
  if (values.dtype() == DType::f64) fill = &fill_entries<double>;

  parallel_for(values.size(0), 16 * n, [&](int64_t begin, int64_t end) {
    std::vector<SortEntry> entries(n);
    std::vector<SortEntry> spare;
    for (int64_t row = begin; row < end; ++row) {
      fill(entries, values, row, descending);
      sort_first(entries, wanted, spare);
      std::transform(entries.begin(), entries.begin() + wanted,
                     order.data<int64_t>() + row * wanted,
                     [](const SortEntry& entry) { return entry.second; });
    }
  });
}

}  // namespace troupe::cpu
