#include "troupe/tensor/creation.hpp"

#include <cstring>

#include "core/capture.hpp"
#include "cpu/backend.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/elementwise.hpp"

namespace troupe {

Tensor empty(const Shape& shape, TensorOptions options) {
  auto storage = backend(options.device).allocate(shape.product() * size_of(options.dtype));
  note_made(storage);
  return {std::move(storage), options.dtype, shape, contiguous_strides(shape)};
}

Tensor full(const Shape& shape, const Operand& value, TensorOptions options) {
  return empty(shape, options).copy_(value);
}

Tensor zeros(const Shape& shape, TensorOptions options) { return full(shape, 0, options); }
Tensor ones(const Shape& shape, TensorOptions options) { return full(shape, 1, options); }
Tensor empty_like(const Tensor& x) { return empty(x.shape(), x.options()); }
Tensor zeros_like(const Tensor& x) { return zeros(x.shape(), x.options()); }
Tensor ones_like(const Tensor& x) { return ones(x.shape(), x.options()); }

Tensor arange(int64_t start, int64_t stop, int64_t step, Device device) {
  if (step == 0) throw ShapeError("arange: the step is 0");
  __extension__ using Wide = __int128;  // The distance between two i64 may not fit one.
  const Wide steps = (Wide{stop} - start + step - (step > 0 ? 1 : -1)) / step;
  const auto count = static_cast<int64_t>(std::clamp<Wide>(steps, 0, INT64_MAX));
  const auto fill = [&](const Tensor& host) {
    auto* values = host.data<int64_t>();
    for (int64_t i = 0; i < count; ++i) values[i] = start + i * step;
  };
  return cpu::host_filled({count}, DType::i64, fill).to(device);
}

Tensor eye(int64_t n, TensorOptions options) {
  const Tensor positions = arange(n, options.device);
  return (positions.unsqueeze(1) == positions).to(options);
}

Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype) {
  if (std::ssize(bytes) != shape.product() * size_of(dtype)) {
    throw ShapeError("from_bytes: {} bytes do not make {}{}", bytes.size(), dtype, shape);
  }
  return cpu::host_filled(shape, dtype, [&](const Tensor& host) {
    if (dtype == DType::boolean) {  // A bool that is neither 0 nor 1 is undefined behaviour.
      std::ranges::transform(bytes, host.data<bool>(),
                             [](std::byte b) { return b != std::byte{}; });
    } else if (!bytes.empty()) {
      std::memcpy(host.raw_data(), bytes.data(), bytes.size());
    }
  });
}

}  // namespace troupe
