#pragma once

// Joining, splitting and looking up. Indices are i64 or i32. An index outside [0, size) is a
// `ShapeError` from the kernel, so on a GPU or a stream with a thread it is thrown at the next
// wait.

#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

Tensor cat(const Tensors& parts, int dim = 0);
Tensor stack(const Tensors& parts, int dim = 0);

/// Views of the given sizes, which add up to `x.size(dim)`.
Tensors split(const Tensor& x, const std::vector<int64_t>& sizes, int dim = 0);
/// `count` views whose sizes differ by at most one, the larger first: 7 in 3 is 3, 2, 2.
Tensors chunk(const Tensor& x, int64_t count, int dim = 0);
/// One view per entry of `dim`, without that dimension.
Tensors unbind(const Tensor& x, int dim = 0);

/// result[i][j] = x[index[i][j]][j] for dim 0, and so on.
Tensor gather(const Tensor& x, int dim, const Tensor& index);
/// A copy of `x` in which result[index[i][j]][j] += source[i][j] for dim 0, and so on.
Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source);
/// The entries of `dim` that the one-dimensional `index` lists.
Tensor index_select(const Tensor& x, int dim, const Tensor& index);
/// Rows of `table`: ids [...] and a table [rows, width] give [..., width].
Tensor embedding(const Tensor& ids, const Tensor& table);
/// ids [...] give i64 [..., classes].
Tensor one_hot(const Tensor& ids, int64_t classes);

/// Zeroes what lies above, or below, the given diagonal of the last two dimensions.
Tensor tril(const Tensor& x, int64_t diagonal = 0);
Tensor triu(const Tensor& x, int64_t diagonal = 0);

}  // namespace troupe
