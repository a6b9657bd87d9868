#include <bit>

#include "kernels/kernels.hpp"
#include "kernels/walk.cuh"

namespace troupe::gpu {
namespace {

/// The dimension of a table that an index chooses along.
struct Entries {
  int64_t count, stride;
  Fault* fault;

  __device__ bool has(int64_t index) const {
    return expect_index(fault, Fault::Kind::index, index, count);
  }
};

/// The strides with which an index of zeros would walk `table`.
Strides first_entries(const Tensor& table, int dim) {
  Strides strides = table.strides();
  strides[dim] = 0;
  return strides;
}

template <class Bits>
__global__ void gather_kernel(const __grid_constant__ Walk<3> walk, Span<Bits> out,
                              Span<const int64_t> index, Span<const Bits> table, Entries entries) {
  each_item(walk.steps(), [&](int64_t i) {
    const auto runs = walk[i].runs;
    Run from = runs[2];
    Pack<Bits> values{};
    if (runs[1].stride == 0) {  // As along the rows of an embedding.
      if (const int64_t chosen = at(index, runs[1].first); entries.has(chosen)) {
        from.first += chosen * entries.stride;
        values = load<Bits>(table, from);
      }
    } else {
      const auto chosen = load<int64_t>(index, runs[1]);
      for (int k = 0; k < pack_size; ++k) {
        if (k >= from.count || !entries.has(chosen[k])) continue;
        values[k] = at(table, from.first + k * from.stride + chosen[k] * entries.stride);
      }
    }
    store(out, runs[0], values);
  });
}

/// The terms that may fall on the same sums: one line of the index along the chosen dimension.
struct Terms {
  int64_t count, index_stride, source_stride;
};

// Terms with equal indices must add in order, so nothing is atomic. Each line's sums are dealt out
// to `owners` threads, and each of those reads the whole line and adds the terms that are its own.
__global__ void scatter_add_kernel(const __grid_constant__ Walk<3, 1> lines, Untyped<std::byte> out,
                                   Span<const int64_t> index, Untyped<const std::byte> source,
                                   Entries entries, Terms terms, int64_t owners) {
  out.visit([&](auto sums) {
    using T = std::remove_pointer_t<decltype(sums.data)>;
    using Wide = std::conditional_t<std::is_class_v<T>, float, T>;
    const auto values = source.as<T>();
    each_item(owners * lines.steps(), [&](int64_t i) {
      const int64_t owner = i / lines.steps();
      const auto runs = lines[i % lines.steps()].runs;
      for (int64_t j = 0; j < terms.count; ++j) {
        const int64_t chosen = at(index, runs[1].first + j * terms.index_stride);
        if ((chosen & (owners - 1)) != owner || !entries.has(chosen)) continue;
        T& sum = at(sums, runs[0].first + chosen * entries.stride);
        sum = cast<T>(cast<Wide>(sum) +
                      cast<Wide>(at(values, runs[2].first + j * terms.source_stride)));
      }
    });
  });
}

__global__ void refuse_any_kernel(Span<const bool> faults, const char* message, Fault* fault) {
  each_item(faults.size, [&](int64_t i) {
    if (!at(faults, i)) return;
    fault->index = i;
    fault->message = message;
    __threadfence_system();  // The host may look at any time.
    fault->kind = Fault::Kind::refusal;
  });
}

}  // namespace

void gather(const Tensor& out, const Tensor& source, int dim, const Tensor& index) {
  with_bits_type(out.dtype(), [&]<class Bits>(Bits) {
    Work work(out.device());
    const Walk<3> walk(out.shape(), {out.strides(), index.strides(), first_entries(source, dim)});
    start(work, "gather", gather_kernel<Bits>, threads_for(walk.steps()), walk,
          work.writes<Bits>(out), work.reads<int64_t>(index), work.reads<Bits>(source),
          Entries{source.size(dim), source.stride(dim), work.fault()});
  });
}

void scatter_add(const Tensor& out, int dim, const Tensor& index, const Tensor& source) {
  if (index.numel() == 0) return;
  Work work(out.device());
  Shape shape = index.shape();
  shape[dim] = 1;
  const Walk<3, 1> lines(shape, {out.strides(), index.strides(), source.strides()});
  const int64_t threads = int64_t{2} * block_size * work.processors();
  const int64_t wanted = std::min({threads / lines.steps(), out.size(dim), index.size(dim)});
  const auto owners = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(wanted)));
  start(work, "scatter_add", scatter_add_kernel, threads_for(owners * lines.steps()), lines,
        Untyped<std::byte>{work.writes<std::byte>(out), out.dtype()}, work.reads<int64_t>(index),
        Untyped<const std::byte>{work.reads<std::byte>(source), source.dtype()},
        Entries{out.size(dim), out.stride(dim), work.fault()},
        Terms{index.size(dim), index.stride(dim), source.stride(dim)}, owners);
}

void refuse_any(const Tensor& faults, const char* message) {
  Work work(faults.device());
  start(work, "refuse_any", refuse_any_kernel, threads_for(faults.numel()),
        work.reads<bool>(faults), message, work.fault());
}

}  // namespace troupe::gpu
