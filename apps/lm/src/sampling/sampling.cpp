#include "troupe/lm/sampling.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "troupe/tensor/ops.hpp"

namespace troupe::lm {
namespace {

std::vector<float> biased_and_penalized(std::span<const float> logits, const Draw& draw) {
  const Sampling& sampling = draw.sampling;
  std::vector<float> scores(logits.begin(), logits.end());
  for (const auto& [id, bias] : sampling.logit_bias) scores.at(id) += static_cast<float>(bias);
  if (!sampling.has_penalties()) return scores;

  const auto penalty = static_cast<float>(sampling.repetition_penalty);
  for (const int64_t id : std::set(draw.text.begin(), draw.text.end())) {
    float& score = scores.at(id);
    score = score < 0 ? score * penalty : score / penalty;
  }
  std::map<int64_t, double> counts;
  for (const int64_t id : std::span(draw.text).last(draw.drawn)) ++counts[id];
  for (const auto& [id, count] : counts) {
    scores[id] -=
        static_cast<float>(sampling.presence_penalty + count * sampling.frequency_penalty);
  }
  return scores;
}

double weight_of(const std::vector<int64_t>& ids, const std::vector<float>& weights) {
  return std::accumulate(ids.begin(), ids.end(), 0.0,
                         [&](double sum, int64_t id) { return sum + weights[id]; });
}

/// The tokens that top-k, top-p and min-p leave. The likeliest has the weight 1, and always stays.
std::vector<int64_t> candidates(const std::vector<float>& weights, const Sampling& sampling) {
  std::vector<int64_t> ids(weights.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto rank = [&](int64_t id) { return std::pair(-weights[id], id); };
  const auto drop_below = [&](double least) {
    std::erase_if(ids, [&](int64_t id) { return weights[id] < least; });
  };
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(ids)) {
    std::ranges::partial_sort(ids, ids.begin() + sampling.top_k, {}, rank);
    ids.resize(sampling.top_k);
  }
  if (sampling.top_p < 1) {
    const double total = weight_of(ids, weights);
    // Even all together, lighter tokens would fit outside the share. So they need no sorting.
    drop_below((1 - sampling.top_p) * total / static_cast<double>(ids.size()));
    std::ranges::sort(ids, {}, rank);
    size_t kept = 1;
    for (double sum = weights[ids[0]]; kept < ids.size() && sum < sampling.top_p * total;) {
      sum += weights[ids[kept++]];
    }
    ids.resize(kept);
  }
  if (sampling.min_p > 0) drop_below(sampling.min_p);
  return ids;
}

}  // namespace

void Sampling::check(int64_t vocabulary) const {
  const auto within = [](std::string_view name, double value, double low, double high) {
    if (value >= low && value <= high) return;
    throw InputError("{} is {}; use a number from {} to {}", name, value, low, high);
  };
  within("repetition_penalty", repetition_penalty, 1e-6, 1e6);
  within("presence_penalty", presence_penalty, -100, 100);
  within("frequency_penalty", frequency_penalty, -100, 100);
  within("temperature", temperature, 0, INFINITY);
  within("top_k", static_cast<double>(top_k), 0, INFINITY);
  within("top_p", top_p, 0, 1);
  within("min_p", min_p, 0, 1);
  for (const auto& [id, bias] : logit_bias) {
    within("a token of logit_bias", static_cast<double>(id), 0,
           static_cast<double>(vocabulary - 1));
    within("a value of logit_bias", bias, -100, 100);
  }
}

int64_t draw_token(std::span<const float> logits, const Draw& draw) {
  const Sampling& sampling = draw.sampling;
  std::vector<float> scores = biased_and_penalized(logits, draw);
  const Tensor all = tensor(scores);
  const double peak = max(all).item();
  if (!std::isfinite(peak)) return no_token;
  if (sampling.temperature == 0) return std::ranges::find(scores, peak) - scores.begin();

  constexpr double negligible = -200;
  for (float& score : scores) {
    score = static_cast<float>(std::max(negligible, (score - peak) / sampling.temperature));
  }
  const auto weights = exp(tensor(scores)).to_vector<float>();
  const std::vector<int64_t> ids = candidates(weights, sampling);
  const UseRandomKey key(
      random_key({random_key(sampling.seed, "sample"), static_cast<uint64_t>(draw.drawn)}));
  const double point = rand({}, DType::f64).item() * weight_of(ids, weights);
  for (double sum = 0; const int64_t id : ids) {
    sum += weights[id];
    if (sum > point) return id;
  }
  return std::ranges::max(ids, {}, [&](int64_t id) { return weights[id]; });
}

}  // namespace troupe::lm
