// Copies a factor into f32 rows, whatever its type and layout. Widening is exact, so a product
// with a stored weight has the bits of a product with the widened weight. tiles.cpp includes this
// once per instruction set.

// -- Readers -------------------------------------------------------------------------------------
// `one` gives number j of a line, and `vector` gives as many as fill a `D`, from j on. In a
// quantized line, j is then a multiple of that count.

template <class T>
HWY_INLINE const T* elements(const std::byte* line) {
  return reinterpret_cast<const T*>(line);
}

template <class D>
HWY_INLINE auto widen_halves(D d, hn::Vec<hn::Rebind<uint16_t, D>> bits) {
  return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
}

template <class D>
HWY_INLINE auto scaled(D d, Half scale, hn::Vec<hn::Rebind<int8_t, D>> levels) {
  return hn::Mul(widen_halves(d, hn::Set(hn::Rebind<uint16_t, D>(), scale.bits)),
                 hn::ConvertTo(d, hn::PromoteTo(hn::RebindToSigned<D>(), levels)));
}

struct ReadF32 {
  static float one(const std::byte* line, int64_t j) { return elements<float>(line)[j]; }
  static HWY_INLINE auto vector(auto d, const std::byte* line, int64_t j) {
    return hn::LoadU(d, elements<float>(line) + j);
  }
};

struct ReadF16 {
  static float one(const std::byte* line, int64_t j) {
    return static_cast<float>(elements<Half>(line)[j]);
  }
  template <class D>
  static HWY_INLINE auto vector(D d, const std::byte* line, int64_t j) {
    return widen_halves(d, hn::LoadU(hn::Rebind<uint16_t, D>(), elements<uint16_t>(line) + j));
  }
};

struct ReadBf16 {
  static float one(const std::byte* line, int64_t j) {
    return static_cast<float>(elements<BFloat16>(line)[j]);
  }
  template <class D>
  static HWY_INLINE auto vector(D d, const std::byte* line, int64_t j) {
    const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), elements<uint16_t>(line) + j);
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
  }
};

struct ReadQ8 {
  static float one(const std::byte* line, int64_t j) {
    const Q8Block& block = elements<Q8Block>(line)[j / quantization_block];
    return static_cast<float>(block.scale) *
           static_cast<float>(block.levels[j % quantization_block]);
  }
  template <class D>
  static HWY_INLINE auto vector(D d, const std::byte* line, uint64_t j) {
    const Q8Block& block = elements<Q8Block>(line)[j / quantization_block];
    return scaled(d, block.scale,
                  hn::LoadU(hn::Rebind<int8_t, D>(), &block.levels[j % quantization_block]));
  }
};

struct ReadQ4 {
  static constexpr int64_t half = quantization_block / 2;

  static float one(const std::byte* line, int64_t j) {
    const Q4Block& block = elements<Q4Block>(line)[j / quantization_block];
    const int code = block.codes[j % half] >> (j / half % 2 * 4) & 15;
    return static_cast<float>(block.scale) * static_cast<float>(q4_levels[code]);
  }
  template <class D>
  static HWY_INLINE auto vector(D d, const std::byte* line, uint64_t j) {
    const hn::Rebind<uint8_t, D> bytes;
    const hn::Rebind<int8_t, D> levels;
    const Q4Block& block = elements<Q4Block>(line)[j / quantization_block];
    const auto pairs = hn::LoadU(bytes, &block.codes[j % half]);
    const auto codes =
        j / half % 2 == 0 ? hn::And(pairs, hn::Set(bytes, 15)) : hn::ShiftRight<4>(pairs);
    const auto table = hn::LoadU(hn::CappedTag<int8_t, 16>(), q4_levels.data());
    return scaled(d, block.scale, hn::TableLookupBytes(table, hn::BitCast(levels, codes)));
  }
};

/// Calls `use` with the reader of `dtype`.
HWY_INLINE auto with_reader(DType dtype, const auto& use) {
  // clang-format off
  switch (dtype) {
    case DType::f16:  return use(ReadF16{});
    case DType::bf16: return use(ReadBf16{});
    case DType::q8:   return use(ReadQ8{});
    case DType::q4:   return use(ReadQ4{});
    default:          return use(ReadF32{});
  }
  // clang-format on
}

// -- Copies --------------------------------------------------------------------------------------
// They take their arguments by value, so that the stores cannot alias them.

/// Copies the elements of `from` that lie outside its first `rows` by `columns`.
template <class Read>
HWY_NOINLINE void copy_edges(Matrix<float> to, Factor from, int64_t rows, int64_t columns) {
  for (int64_t i = columns == from.columns ? rows : 0; i < from.rows; ++i) {
    for (int64_t j = i < rows ? columns : 0; j < from.columns; ++j) {
      const auto [line, position] = from.by_columns ? std::pair(j, i) : std::pair(i, j);
      to(i, j) = Read::one(from.data + line * from.line_bytes, from.skipped + position);
    }
  }
}

#if TROUPE_IS_PLAIN
template <class Read>
void copy_as(const Matrix<float>& to, const Factor& from) {
  copy_edges<Read>(to, from, 0, 0);
}
#else
template <class Read>
HWY_NOINLINE void copy_rows(Matrix<float> to, Factor from) {
  const int64_t whole = from.columns / width * width;
  const auto copy = [&](int64_t i, int64_t j) HWY_ATTR {
    const auto numbers = Read::vector(tag, from.data + i * from.line_bytes, from.skipped + j);
    hn::StoreU(numbers, tag, to.row(i) + j);
  };
  if (whole == 2 * width) {  // A panel on AVX2, for which an inner loop would double the cost.
    for (int64_t i = 0; i < from.rows; ++i) {
      copy(i, 0);
      copy(i, width);
    }
  } else {
    for (int64_t i = 0; i < from.rows; ++i) {
      for (int64_t j = 0; j < whole; j += width) copy(i, j);
    }
  }
  copy_edges<Read>(to, from, from.rows, whole);
}

#include "cpu/gemm/across.inc"

template <class Read>
HWY_NOINLINE void copy_columns(Matrix<float> to, Factor from) {
  constexpr int step = Across<Read>::step;
  constexpr int per_word = Across<Read>::per_word;
  const int64_t rows = from.rows / step * step;
  const int64_t columns = from.columns / width * width;
  for (int64_t j = 0; j < columns; j += width) {
    for (int64_t i = 0; i < rows; i += step) {
      Across<Read> across;
      across.load(from.data + j * from.line_bytes, from.line_bytes, from.skipped + i);
#pragma GCC unroll 32
      for (int n = 0; n < step; ++n) {
        Whole{j}.store(to.row(i + n), across.number(n / per_word, n % per_word));
      }
    }
  }
  copy_edges<Read>(to, from, rows, columns);
}

template <class Read>
void copy_as(const Matrix<float>& to, const Factor& from) {
  (from.by_columns ? copy_columns<Read> : copy_rows<Read>)(to, from);
}
#endif

void widen(const Matrix<float>& to, const Factor& from) {
  with_reader(from.dtype, [&]<class Read>(Read) HWY_ATTR { copy_as<Read>(to, from); });
  if (!from.rounded || from.dtype == DType::bf16) return;
  for (int64_t i = 0; i < from.rows; ++i) {
    float* row = to.row(i);
    each(from.columns, [&](auto at) HWY_ATTR { at.store(row, round_to_bf16(at.load(row))); });
  }
}
