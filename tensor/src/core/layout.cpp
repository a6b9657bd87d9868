#include "core/layout.hpp"

#include "core/capture.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/snapshot_scope.hpp"

namespace troupe {

void begin_write(std::string_view operation, const Tensor& x) {
  for (int d = 0; d < x.rank(); ++d) {
    if (x.size(d) > 1 && x.stride(d) == 0) {
      throw ShapeError("{}: the elements of an expanded tensor share memory; clone() it first",
                       operation);
    }
  }
  if (Capture* capture = Capture::current()) {
    capture->expect_within_reach("change", x);
    capture->memory().written.insert(x.storage());
  }
  Snapshots::before_write(*x.storage());
  x.storage()->mark_changed();
}

Tensor as_rows(const Tensor& x) {
  if (x.rank() == 0) return x.view({1, 1});
  return x.reshape({x.shape().slice(0, x.rank() - 1).product(), x.size(-1)});
}

Tensor with_contiguous_rows(const Tensor& x) {
  return x.size(-1) == 1 || x.stride(-1) == 1 ? x : x.clone();
}

Tensor empty_weight(const Shape& shape, TensorOptions options) {
  constexpr int64_t aliasing_period = 1024;
  constexpr int64_t cache_line = 64;
  const int64_t element = size_of(options.dtype);
  if (!options.device.is_cpu() || shape.size() != 2 || shape.product() == 0 ||
      shape[1] * element % aliasing_period != 0) {
    return empty(shape, options);
  }
  return empty({shape[0], shape[1] + cache_line / element}, options).narrow(1, 0, shape[1]);
}

}  // namespace troupe
