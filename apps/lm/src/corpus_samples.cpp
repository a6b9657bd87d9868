// Cutting a corpus into samples.

#include <algorithm>

#include "troupe/lm/corpus.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {

int64_t Corpus::tokens() const {
  int64_t count = stream.size();
  for (const Exchange& exchange : exchanges) count += exchange.length;
  return count;
}

int64_t Corpus::longest_exchange() const {
  return exchanges.empty() ? 0 : std::ranges::max(exchanges, {}, &Exchange::length).length;
}

std::pair<Corpus, Corpus> Corpus::split(double fraction) const {
  const auto kept = [&](int64_t all) {
    return static_cast<int64_t>(static_cast<double>(all) * (1 - fraction));
  };
  const int64_t size = kept(stream.size());
  const auto middle = exchanges.begin() + kept(std::ssize(exchanges));
  return {
      {name, stream.slice(0, size), {exchanges.begin(), middle}, ids, labels, has_conversations},
      {name,
       stream.slice(size, stream.size() - size),
       {middle, exchanges.end()},
       ids,
       labels,
       has_conversations}};
}

Samples::Samples(Corpus corpus, int64_t length)
    : corpus_(std::move(corpus)), stream_(corpus_.stream, length), length_(length) {
  std::erase_if(corpus_.exchanges,
                [&](const Corpus::Exchange& exchange) { return exchange.first_label > length; });
}

Example Samples::get(int64_t index) const {
  if (index < stream_.size()) return stream_.get(index);
  const Corpus::Exchange& exchange = corpus_.exchanges.at(index - stream_.size());
  const int64_t count = std::min<int64_t>(exchange.length - 1, length_);
  // No earlier position sees the padding, and the loss does not cover it.
  const auto padded = [&](const Tokens& tokens, int64_t first, int64_t padding) {
    return cat({tokens.read(first, count), full({length_ - count}, padding, DType::i64)});
  };
  return {padded(corpus_.ids, exchange.start, 0),
          padded(corpus_.labels, exchange.start + 1, ignore_index)};
}

Overlong count_overlong(const Corpus& corpus, int64_t length) {
  Overlong overlong;
  for (const Corpus::Exchange& exchange : corpus.exchanges) {
    if (exchange.length - 1 <= length) continue;
    ++(exchange.first_label > length ? overlong.left_out : overlong.cut);
  }
  return overlong;
}

}  // namespace troupe::lm
