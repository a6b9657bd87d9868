#include "cpu/walk.hpp"

namespace troupe::cpu {

Walk::Walk(const Shape& shape, const std::vector<Operand>& operands) {
  tracks_.reserve(operands.size());
  for (const Operand& operand : operands) {
    // Kernels write only to the lines of their output, which is a tensor and so is not const.
    tracks_.push_back({const_cast<std::byte*>(operand.raw_data()), operand.dtype(), {}});
  }
  const auto stride = [&](size_t operand, int dim) {
    return operands[operand].is_tensor() ? operands[operand].tensor().strides()[dim] : 0;
  };

  for (int d = 0; d < shape.size(); ++d) {
    if (shape[d] == 1) continue;
    bool merges = !shape_.empty();
    for (size_t i = 0; merges && i < tracks_.size(); ++i) {
      merges = tracks_[i].strides.back() == stride(i, d) * shape[d];
    }
    if (!merges) {
      shape_.push_back(1);
      for (Track& track : tracks_) track.strides.push_back(0);
    }
    shape_.back() *= shape[d];
    for (size_t i = 0; i < tracks_.size(); ++i) tracks_[i].strides.back() = stride(i, d);
  }
  if (shape_.empty()) {
    shape_ = {1};
    for (Track& track : tracks_) track.strides = {1};
  }
}

void Walk::each(int64_t begin, int64_t end, int64_t longest,
                const std::function<void(const Run&)>& visit) const {
  if (begin >= end) return;
  const int inner = shape_.size() - 1;
  Dims index = shape_;
  int64_t rest = begin;
  for (int d = inner; d >= 0; --d) {
    index[d] = rest % shape_[d];
    rest /= shape_[d];
  }

  for (Run run{.first = begin}; run.first < end; run.first += run.count) {
    run.count = std::min({longest, end - run.first, shape_[inner] - index[inner]});
    for (size_t i = 0; const Track& track : tracks_) {
      int64_t offset = 0;
      for (int d = 0; d <= inner; ++d) offset += index[d] * track.strides[d];
      run.lines[i++] = {track.data + offset * size_of(track.dtype), track.dtype,
                        track.strides[inner]};
    }
    visit(run);

    index[inner] += run.count;
    for (int d = inner; d > 0 && index[d] == shape_[d]; --d) {
      index[d] = 0;
      ++index[d - 1];
    }
  }
}

}  // namespace troupe::cpu
