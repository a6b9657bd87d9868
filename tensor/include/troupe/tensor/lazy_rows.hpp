#pragma once

// Reading a lazy tensor a few rows at a time, so that even the largest takes little memory. A row
// is an entry of the first dimension, and a scalar is one row.

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "troupe/tensor/file.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe {

/// Gives `count` rows of one tensor, from row `first`.
using RowReader = std::function<Tensor(int64_t first, int64_t count)>;

/// A tensor whose rows can be read without the others. `open` is called for each pass over it.
LazyTensor lazy_rows(const Shape& shape, DType dtype, std::function<RowReader()> open);

/// The tensor whose elements lie in `file` from byte `position`, in row-major order.
LazyTensor lazy_rows(const Shape& shape, DType dtype, std::shared_ptr<const InputFile> file,
                     int64_t position);

/// Begins a pass over `tensor`. One that `lazy_rows` did not make is read whole now, and is a
/// `ShapeError` if it has another shape than it declares. That error calls it `name`.
RowReader open_rows(const LazyTensor& tensor, std::string_view name = "");

int64_t row_count(const Shape& shape);

/// How many rows from `first` make the next *piece*: at most 4 MiB, or else one row.
int64_t piece_rows(const Shape& shape, DType dtype, int64_t first);

/// Calls `visit` with each piece of `tensor`, in order.
void for_each_piece(const LazyTensor& tensor, const std::function<void(const Tensor&)>& visit,
                    std::string_view name = "");

/// The tensor of that shape and type whose rows `map` makes from the same rows of `tensor`. Even to
/// give them all, it reads and maps one piece at a time.
LazyTensor map_rows(const LazyTensor& tensor, const Shape& shape, DType dtype,
                    std::function<Tensor(const Tensor&)> map);

/// `tensor` as another type.
LazyTensor converted(const LazyTensor& tensor, DType dtype);

}  // namespace troupe
