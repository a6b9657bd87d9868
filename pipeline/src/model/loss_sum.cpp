#include "model/loss_sum.hpp"

#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {
namespace {

Tensor scalar(const Operand& value, Device device) {
  return full({}, value.is_tensor() ? value.tensor().detach().reshape({}) : value,
              {DType::f64, device});
}

}  // namespace

Batch LossSum::pack(const Loss& loss) {
  if (loss.sum.numel() != 1) throw ShapeError("its sum is {}, not one number", loss.sum.shape());
  const Device device = loss.sum.device();
  std::vector<Value> values{loss.sum.reshape({}).to(DType::f64), scalar(loss.count, device)};
  for (const auto& [name, sum] : loss.metrics)
    values.insert(values.end(), {name, scalar(sum, device)});
  return values;
}

void LossSum::add(const Batch& packed) {
  sums_.loss += packed[0].tensor().item();
  sums_.count += packed[1].tensor().item();
  for (size_t i = 2; i < packed.size(); i += 2) {
    sums_.metrics[packed[i].text()] += packed[i + 1].tensor().item();
  }
}

Score LossSum::score() const {
  Score score = sums_;
  score.loss /= score.count;
  for (auto& [name, sum] : score.metrics) sum /= score.count;
  return score;
}

}  // namespace troupe::pipeline
