#include "troupe/tensor/lazy_rows.hpp"

#include <algorithm>

#include "core/capture.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe {
namespace {

/// The `read` of a tensor from `lazy_rows`. The way to the rows is kept in `read` itself, so that
/// whoever replaces `read` cannot leave a way to the old values behind.
struct ByRows {
  Tensor operator()() const { return open()(0, rows); }

  std::function<RowReader()> open;
  int64_t rows = 0;
};

Shape with_rows(Shape shape, int64_t count) {
  if (!shape.empty()) shape[0] = count;
  return shape;
}

int64_t row_bytes(const Shape& shape, DType dtype) {
  return with_rows(shape, 1).product() * size_of(dtype);
}

}  // namespace

LazyTensor lazy_rows(const Shape& shape, DType dtype, std::function<RowReader()> open) {
  return {shape, dtype, ByRows{std::move(open), row_count(shape)}};
}

LazyTensor lazy_rows(const Shape& shape, DType dtype, std::shared_ptr<const InputFile> file,
                     int64_t position) {
  RowReader read = [=, file = std::move(file)](int64_t first, int64_t count) {
    refuse_capture({}, "read a file", "read it beforehand");
    // Through u8, because a bool that is neither 0 nor 1 is undefined behaviour.
    const Tensor host = empty(with_rows(shape, count), dtype == DType::boolean ? DType::u8 : dtype);
    file->read(position + first * row_bytes(shape, dtype),
               std::span(host.raw_data(), host.bytes()));
    return host.to(dtype);
  };
  return lazy_rows(shape, dtype, [read] { return read; });
}

RowReader open_rows(const LazyTensor& tensor, std::string_view name) {
  if (const auto* rows = tensor.read.target<ByRows>()) return rows->open();
  const Tensor whole = tensor.read();
  if (whole.shape() != tensor.shape) {
    throw ShapeError("{} is {}, not {} as declared",
                     name.empty() ? "a lazy tensor" : fmt::format("the tensor '{}'", name),
                     whole.shape(), tensor.shape);
  }
  return [whole](int64_t first, int64_t count) {
    return count == row_count(whole.shape()) ? whole : whole.narrow(0, first, count);
  };
}

int64_t row_count(const Shape& shape) { return shape.empty() ? 1 : shape[0]; }

int64_t piece_rows(const Shape& shape, DType dtype, int64_t first) {
  constexpr int64_t piece_bytes = 4 << 20;
  const int64_t fitting = piece_bytes / std::max<int64_t>(row_bytes(shape, dtype), 1);
  return std::min(std::max<int64_t>(fitting, 1), row_count(shape) - first);
}

void for_each_piece(const LazyTensor& tensor, const std::function<void(const Tensor&)>& visit,
                    std::string_view name) {
  if (tensor.shape.product() == 0) return;
  const RowReader read = open_rows(tensor, name);
  for (int64_t first = 0; first < row_count(tensor.shape);) {
    const int64_t count = piece_rows(tensor.shape, tensor.dtype, first);
    visit(read(first, count));
    first += count;
  }
}

LazyTensor map_rows(const LazyTensor& tensor, const Shape& shape, DType dtype,
                    std::function<Tensor(const Tensor&)> map) {
  return lazy_rows(shape, dtype, [=, map = std::move(map)]() -> RowReader {
    return [=, read = open_rows(tensor)](int64_t first, int64_t count) {
      const int64_t at_once = piece_rows(tensor.shape, tensor.dtype, 0);
      if (count <= at_once) return map(read(first, count));
      const Tensor rows = empty(with_rows(shape, count), dtype);
      for (int64_t done = 0; done < count; done += at_once) {
        const int64_t length = std::min(at_once, count - done);
        rows.narrow(0, done, length).copy_(map(read(first + done, length)).detach());
      }
      return rows;
    };
  });
}

LazyTensor converted(const LazyTensor& tensor, DType dtype) {
  if (tensor.dtype == dtype) return tensor;
  return map_rows(tensor, tensor.shape, dtype,
                  [dtype](const Tensor& rows) { return rows.to(dtype); });
}

}  // namespace troupe
