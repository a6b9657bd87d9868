#include "checkpoint/download.hpp"

#include <map>

#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {

Download::Download(Exchange& exchange, const Job& job, int64_t steps)
    : inbox_(exchange, job.workers), steps_(steps) {
  for (int stage = 0; stage < job.depth(); ++stage) {
    inbox_.tell(stages_.emplace_back(job.stage_address(stage)), Capture{inbox_.address()});
  }
}

Download::~Download() {
  for (const Address& stage : stages_) inbox_.tell(stage, Release{inbox_.address()});
}

const std::vector<StateItem>& Download::items() {
  if (std::exchange(is_listed_, true)) return items_;
  std::map<std::pair<std::string, std::string>, std::pair<StateItem, Source>> by_name;
  for (const Captured& listing : inbox_.await<Captured>(stages_.size())) {
    for (size_t i = 0; const StateItem& item : listing.items) {
      by_name[{item.name, item.slot}] = {item, {listing.stage, i++}};
    }
  }
  for (const auto& [name, entry] : by_name) {
    items_.push_back(entry.first);
    sources_.push_back(entry.second);
  }
  return items_;
}

void Download::read(size_t item, const std::function<void(const Tensor&)>& take) {
  constexpr int64_t chunk_bytes = 1 << 20;
  constexpr int64_t most_in_flight = 4;
  const int64_t elements = items().at(item).shape.product();
  const int64_t chunk = chunk_bytes / size_of(items_[item].dtype);
  const Source& source = sources_[item];
  for (int64_t asked = 0, taken = 0; taken < elements; taken += chunk) {
    for (; asked < std::min(elements, taken + most_in_flight * chunk); asked += chunk) {
      inbox_.tell(stages_.at(source.stage), ReadChunk{inbox_.address(), source.item, asked,
                                                      std::min(chunk, elements - asked)});
    }
    take(inbox_.await<Fetched>(1).front().value);
  }
}

State Download::state() {
  const auto whole = [this](size_t item) {
    const Tensor x = empty(items_[item].shape, items_[item].dtype);
    int64_t filled = 0;
    read(item, [&](const Tensor& chunk) {
      x.view({x.numel()}).narrow(0, filled, chunk.numel()).copy_(chunk);
      filled += chunk.numel();
    });
    return x;
  };
  return {steps_, items(), whole};
}

}  // namespace troupe::pipeline
