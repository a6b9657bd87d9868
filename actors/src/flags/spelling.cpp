#include "flags/spelling.hpp"

#include <algorithm>
#include <cctype>

namespace troupe {
namespace {

/// How many letters must be added, dropped, changed or swapped with a neighbour.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector table(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) table[i][0] = i;
  for (size_t j = 0; j <= b.size(); ++j) table[0][j] = j;
  for (size_t i = 1; i <= a.size(); ++i) {
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t change = a[i - 1] == b[j - 1] ? 0 : 1;
      table[i][j] =
          std::min({table[i - 1][j] + 1, table[i][j - 1] + 1, table[i - 1][j - 1] + change});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        table[i][j] = std::min(table[i][j], table[i - 2][j - 2] + 1);
      }
    }
  }
  return table[a.size()][b.size()];
}

}  // namespace

std::string nearest_name(std::string_view word, const std::vector<std::string>& names) {
  constexpr size_t longest_name = 64;
  std::string plain(word.substr(0, longest_name));
  for (char& c : plain) {
    c = c == '_' ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }

  std::string nearest;
  size_t least = SIZE_MAX;
  for (const std::string& name : names) {
    const size_t distance = edit_distance(plain, name);
    // As "micro" for "microbatches", or "batch-size" for "batch".
    const bool overlaps =
        (plain.size() >= 3 && name.starts_with(plain)) || plain.starts_with(name + "-");
    if (distance < least && (distance <= (plain.size() + 1) / 3 || overlaps)) {
      nearest = name;
      least = distance;
    }
  }
  return nearest;
}

}  // namespace troupe
