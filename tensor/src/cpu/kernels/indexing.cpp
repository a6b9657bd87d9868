#include <algorithm>
#include <span>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/walk.hpp"

namespace troupe::cpu {
namespace {

/// Pairs each element of `listed` with the element of `table` that `index` chooses for it.
class Lookup {
 public:
  Lookup(const Tensor& listed, const Tensor& index, const Tensor& table, int dim)
      : entries_(table.size(dim)),
        entry_bytes_(table.stride(dim) * size_of(table.dtype())),
        operands_{listed, index, first_entries(table, dim, index.shape())},
        walk_(index.shape(), operands_) {}

  int64_t size() const { return walk_.size(); }

  /// Calls `visit(listed, chosen, count)`. Where the index is broadcast, as it is along the rows of
  /// an embedding, that is once per run.
  void each(int64_t begin, int64_t end, const auto& visit) const {
    walk_.each(begin, end, INT64_MAX, [&](const Walk::Run& run) {
      const Line& positions = run.lines[1];
      const int64_t step = positions.stride == 0 ? run.count : 1;
      for (int64_t i = 0; i < run.count; i += step) {
        const int64_t position = positions.at<int64_t>(i);
        check(position, entries_);
        Line chosen = from(run.lines[2], i);
        chosen.data += position * entry_bytes_;
        visit(from(run.lines[0], i), chosen, step);
      }
    });
  }

  /// Copies the chosen elements into `listed`. Both hold `T`.
  template <class T>
  void copy_chosen(int64_t begin, int64_t end) const {
    walk_.each(begin, end, INT64_MAX, [&](const Walk::Run& run) {
      const Line listed = run.lines[0];
      const Line positions = run.lines[1];
      const Line table = run.lines[2];
      for (int64_t i = 0; i < run.count; ++i) {
        const int64_t position = positions.at<int64_t>(i);
        check(position, entries_);
        listed.at<T>(i) =
            Line{table.data + position * entry_bytes_, table.dtype, table.stride}.at<T>(i);
      }
    });
  }

 private:
  static void check(int64_t position, int64_t entries) {
    if (position < 0 || position >= entries) {
      throw ShapeError("the index {} is outside [0, {})", position, entries);
    }
  }

  static Line from(Line line, int64_t i) {
    line.data += i * line.stride * size_of(line.dtype);
    return line;
  }

  /// A view of the entries of `table` that an index of all zeros would choose.
  static Tensor first_entries(const Tensor& table, int dim, const Shape& shape) {
    if (shape.product() > 0) check(0, table.size(dim));
    Strides strides = table.strides();
    strides[dim] = 0;
    return {table.storage(), table.dtype(), shape, strides, table.offset()};
  }

  int64_t entries_;
  int64_t entry_bytes_;
  std::vector<Operand> operands_;
  Walk walk_;
};

}  // namespace

void gather(const Tensor& out, const Tensor& source, int dim, const Tensor& index) {
  const Lookup lookup(out, index, source, dim);
  const bool takes_runs = index.stride(-1) == 0 || index.size(-1) == 1;
  parallel_for(lookup.size(), 1, [&](int64_t begin, int64_t end) {
    if (takes_runs) {
      lookup.each(begin, end, convert);
    } else {
      visit(out.dtype(), [&]<class T>(T) { lookup.copy_chosen<T>(begin, end); });
    }
  });
}

// On one thread, since indices may repeat and their terms must add in order.
void scatter_add(const Tensor& out, int dim, const Tensor& index, const Tensor& source) {
  const Lookup lookup(source, index, out, dim);
  visit(out.dtype(), [&]<class T>(T) {
    using Wide = std::conditional_t<std::is_class_v<T>, float, T>;
    lookup.each(0, lookup.size(), [](Line terms, Line sums, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        sums.at<T>(i) = T(static_cast<Wide>(sums.at<T>(i)) + static_cast<Wide>(terms.at<T>(i)));
      }
    });
  });
}

void refuse_any(const Tensor& faults, const char* message) {
  const std::span flags(faults.data<bool>(), faults.numel());
  const auto found = std::ranges::find(flags, true);
  if (found != flags.end())
    throw InputError(fmt::format(fmt::runtime(message), found - flags.begin()));
}

}  // namespace troupe::cpu
