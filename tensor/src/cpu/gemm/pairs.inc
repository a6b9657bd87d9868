// Products of bf16 by the instruction VDPBF16PS, which takes two terms at once. A *pair* is two
// bf16 in the place of one float. The instruction adds the product of the high halves and then that
// of the low ones, each as a fused multiply-add does. So a pair has its earlier term in the high
// half, and the sums are those of the f32 loops. tiles.cpp includes this for AVX-512.

constexpr hn::RebindToUnsigned<decltype(tag)> word_tag;

HWY_INLINE Lanes pair_of(Lanes earlier, Lanes later) {
  const auto low = hn::ShiftRight<16>(hn::BitCast(word_tag, round_to_bf16(later).v));
  return hn::Or(round_to_bf16(earlier).v, hn::BitCast(tag, low));
}

/// Joins each two rows of `from`. The arguments are copies, so that the stores cannot alias them.
void pair_rows(Matrix<float> to, Matrix<float> from, float padding) {
  for (int64_t i = 0; i < from.rows; i += 2) {
    each(from.columns, [&](auto at) HWY_ATTR {
      const Lanes later = i + 1 < from.rows ? at.load(from.row(i + 1)) : padding;
      at.store(to.row(i / 2), pair_of(at.load(from.row(i)), later));
    });
  }
}

/// Joins each two columns of `from`.
void pair_columns(Matrix<float> to, Matrix<float> from, float padding) {
  for (int64_t i = 0; i < from.rows; ++i) {
    const auto vector_at = [&](int64_t j) HWY_ATTR {
      if (j + width <= from.columns) return Whole{j}.load(from.row(i)).v;
      const Rest rest{std::min(j, from.columns), std::max<int64_t>(from.columns - j, 0)};
      return rest.inside(rest.load(from.row(i)), padding).v;
    };
    each(to.columns, [&](auto at) HWY_ATTR {
      const auto first = vector_at(2 * at.first);
      const auto second = vector_at(2 * at.first + width);
      at.store(to.row(i),
               pair_of(hn::ConcatEven(tag, second, first), hn::ConcatOdd(tag, second, first)));
    });
  }
}

struct PairedTerms {
  // Highway 1.0 has no target with this instruction, so the compiler would refuse its intrinsic.
  static HWY_INLINE Lanes add(Lanes a, Lanes b, Lanes sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.v.raw) : "v"(a.v.raw), "v"(b.v.raw));
    return sum;
  }
};

/// Intel's processors have the instruction too, but are slower with it than without.
bool pairs_are_faster() {
  return __builtin_cpu_supports("avx512bf16") != 0 && __builtin_cpu_is("amd") != 0;
}
