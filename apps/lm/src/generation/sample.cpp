#include "troupe/lm/sample.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "troupe/tensor/ops.hpp"

namespace troupe::lm {
namespace {

Tensor penalized(const Tensor& logits, const std::vector<int64_t>& seen, double penalty) {
  if (penalty == 1) return logits;
  std::vector<double> scores = logits.to_vector<double>();
  for (const int64_t id : std::set(seen.begin(), seen.end())) {
    double& score = scores.at(id);
    score = score < 0 ? score * penalty : score / penalty;
  }
  return tensor(scores);
}

}  // namespace

int64_t draw_token(const Tensor& logits, const SampleOptions& options) {
  const Tensor scores = logits.to_host(DType::f64);
  if (!isfinite(max(scores)).item<bool>()) throw Error("the model's logits are not finite");
  if (options.temperature == 0) return argmax(scores).item<int64_t>();

  const auto weights = exp((scores - max(scores)) / options.temperature).to_vector<double>();
  std::vector<int64_t> ids(weights.size());
  std::iota(ids.begin(), ids.end(), 0);
  if (options.top_k > 0 || options.top_p < 1 || options.min_p > 0) {
    const int64_t kept =
        options.top_k > 0 ? std::min(options.top_k, std::ssize(ids)) : std::ssize(ids);
    std::ranges::partial_sort(ids, ids.begin() + kept, {},
                              [&](int64_t id) { return std::pair(-weights[id], id); });
    ids.resize(kept);
  }
  std::vector<double> sums;
  sums.reserve(ids.size());
  for (double sum = 0; const int64_t id : ids) sums.push_back(sum += weights[id]);
  auto last = std::ranges::lower_bound(sums, std::min(options.top_p, 1.0) * sums.back());
  while (last != sums.begin() && weights[ids[last - sums.begin()]] < options.min_p) --last;
  const double point = rand({}, DType::f64).item() * *last;
  return ids[std::upper_bound(sums.begin(), last, point) - sums.begin()];
}

std::vector<int64_t> sample(Pipe& pipe, std::vector<int64_t> prompt, const SampleOptions& options) {
  if (prompt.empty()) throw InputError("sample: the prompt is empty");
  const UseRandomKey key(random_key(options.seed, "sample"));
  const int64_t given = std::ssize(prompt);
  std::vector<int64_t> ids = std::move(prompt);
  for (int64_t drawn = 0; drawn < options.tokens; ++drawn) {
    const Tensor context = tensor(ids).slice(0, -options.context).unsqueeze(0);
    // Once the context window has slid past the start, every token has a new position, so the cache
    // cannot be used.
    const bool goes_on = drawn > 0 && context.numel() == std::ssize(ids) &&
                         context.numel() != options.short_context + 1;
    const int64_t cached = goes_on ? context.numel() - 1 : 0;
    const Batch input = options.cache ? Batch{context.slice(1, cached), cached} : Batch(context);
    const Tensor logits = pipe.predict(input)[0].tensor()[0][-1];
    ids.push_back(draw_token(penalized(logits, ids, options.repetition_penalty), options));
    if (options.on_token) options.on_token(ids.back());
    if (std::ranges::count(options.stops, ids.back()) > 0) break;
  }
  return {ids.begin() + given, ids.end()};
}

}  // namespace troupe::lm
