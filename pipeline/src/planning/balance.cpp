#include <algorithm>
#include <cmath>

#include "troupe/pipeline/plan.hpp"

namespace troupe {

std::vector<int> balance(const std::vector<Cost>& layers, const std::vector<Capacity>& partitions) {
  const auto count = static_cast<int>(layers.size());
  const auto parts = static_cast<int>(partitions.size());
  if (parts < 1 || parts > count) {
    throw InputError("split: {} layers cannot fill {} partitions", count, parts);
  }

  // best[p][n] is the best way to give the first n layers to the first p partitions.
  struct Split {
    double slowest = INFINITY;
    int last = 0;  // Layers in the last of those partitions.
  };
  std::vector best(parts + 1, std::vector<Split>(count + 1));
  best[0][0].slowest = 0;
  for (int p = 1; p <= parts; ++p) {
    const Capacity& capacity = partitions[p - 1];
    for (int n = p; n <= count - (parts - p); ++n) {
      double time = 0;
      int64_t bytes = 0;
      for (int last = 1; last <= n - (p - 1); ++last) {
        time += layers[n - last].time() / capacity.speed;
        bytes += layers[n - last].state_bytes + layers[n - last].activation_bytes;
        if (bytes > capacity.bytes || time >= best[p][n].slowest) break;
        const double slowest = std::max(time, best[p - 1][n - last].slowest);
        if (slowest < best[p][n].slowest) best[p][n] = {slowest, last};
      }
    }
  }

  if (best[parts][count].last == 0) {
    int64_t bytes = 0;
    for (const Cost& layer : layers) bytes += layer.state_bytes + layer.activation_bytes;
    throw InputError(
        "split: the model needs {} MiB, and no split of it fits the nodes' free "
        "memory; use more nodes or a smaller model",
        bytes >> 20);
  }
  std::vector<int> sizes(parts);
  for (int p = parts, n = count; p > 0; --p) n -= sizes[p - 1] = best[p][n].last;
  return sizes;
}

}  // namespace troupe
