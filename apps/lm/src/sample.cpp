#include "troupe/lm/sample.hpp"

#include "troupe/tensor/ops.hpp"

namespace troupe::lm {

std::vector<int64_t> sample(Pipe& pipe, std::vector<int64_t> prompt, const SampleOptions& options) {
  const UseRandomKey key(random_key(options.seed, "sample"));
  std::vector<int64_t> ids = std::move(prompt);
  for (int64_t i = 0; i < options.tokens; ++i) {
    const Tensor context = tensor(ids).slice(0, -options.context).unsqueeze(0);
    const Tensor logits = pipe.predict(context).tensor()[0][-1];
    // The largest of the logits plus Gumbel noise is a draw from their softmax.
    const Tensor noise = -log(-log(rand(logits.shape())));
    ids.push_back(argmax(logits / options.temperature + noise).item<int64_t>());
  }
  return {ids.end() - options.tokens, ids.end()};
}

}  // namespace troupe::lm
