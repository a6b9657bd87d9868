// The gated delta rule, a step at a time. With S the state and G its gradient:
//
//   forward    e = v - a S^T k      d = b e       S = a S + k d^T      o = S^T q
//   backward   G = a' (G - k' dv'^T) + q do^T     dd = G^T k           dv = b dd
//              dq = S do            dk = G d - a S dv, with S as it was before the step
//
// a is the decay, b the strength, and ' marks the next step's. Once the errors e and the values'
// gradients are known, neither S nor G feeds back into its own update, so backward can run both
// again and need not keep a state for each step.
//
// The columns of a state never mix. So a *strip* of them stays in the first-level cache for a whole
// sequence, each in a lane, and no sum crosses lanes. dq and dk are sums along rows, so they come
// from strips of the transposed states.

#include <array>
#include <numeric>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/simd.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu {
namespace {

using Floats = Matrix<float>;
using StripRow = std::array<float, widest_strip>;

/// The columns [first, first + count) of a state, which starts at zero.
class Strip {
 public:
  Strip(const Simd& simd, int64_t rows, int64_t first, int64_t count)
      : first_(first),
        count_(count),
        memory_(empty({rows, strip_vectors * simd.width})),
        state_(Floats::of(memory_)) {
    std::fill_n(state_.data, memory_.numel(), 0.F);
  }

  const Floats& state() const { return state_; }

  /// This strip's part of `row`, times `scale`.
  StripRow load(const float* row, float scale = 1) const {
    StripRow part{};
    for (int64_t i = 0; i < count_; ++i) part[i] = scale * row[first_ + i];
    return part;
  }
  void store(float* row, const float* part) const { std::copy_n(part, count_, row + first_); }
  /// This strip's part of `row` += scale * `part`.
  void add(float* row, float scale, const StripRow& part) const {
    for (int64_t i = 0; i < count_; ++i) row[first_ + i] += scale * part[i];
  }

 private:
  int64_t first_, count_;
  Tensor memory_;
  Floats state_;
};

/// One head of one sequence.
class DeltaHead {
 public:
  DeltaHead(const DeltaRuleArgs& args, int64_t first, int64_t length, int64_t head)
      : first_(first),
        length_(length),
        head_(head),
        heads_(args.value.size(1)),
        query_(rows_of(args.query)),
        key_(rows_of(args.key)),
        value_(rows_of(args.value)),
        errors_(rows_of(args.errors)),
        decay_(rows_of(args.decay)),
        strength_(rows_of(args.strength)) {}

  /// `state` has no data if the head starts at zero, and its last state is not wanted.
  void forward(const Tensor& result, const Floats& state) const {
    const Floats out = rows_of(result);
    each_strip(key_.columns, value_.columns, [&](const Strip& strip) {
      StripRow recalled{};
      StripRow read{};
      const auto advance = [&](int64_t t, float decay, const StripRow& delta, int64_t next) {
        simd_->write_and_read_twice(
            strip.state(), decay, {StateWrite{key_.row(t), delta.data()}},
            {StateRead{query_.row(t), read.data()}, {key_.row(next), recalled.data()}});
      };
      if (state.data != nullptr) {
        for (int64_t i = 0; i < state.rows; ++i) {
          std::copy_n(strip.load(state.row(i)).data(), strip.state().columns, strip.state().row(i));
        }
        advance(0, 1, {}, 0);
      }
      for (int64_t t = 0; t < length_; ++t) {
        strip.store(errors_.row(t), strip.load(value_.row(t)).data());
        strip.add(errors_.row(t), -decay_(t, 0), recalled);
        advance(t, decay_(t, 0), strip.load(errors_.row(t), strength_(t, 0)), after(t));
        strip.store(out.row(t), read.data());
      }
      for (int64_t i = 0; i < state.rows; ++i) strip.store(state.row(i), strip.state().row(i));
    });
  }

  void backward(const Tensor& grad, const DeltaRuleInputs& grads) const {
    const Gradients d{rows_of(grad), rows_of(grads.query), rows_of(grads.key),
                      rows_of(grads.value)};
    value_gradients(d, rows_of(grads.strength));
    const Tensor overlaps = empty({length_ / anchor_steps, key_.columns});
    query_and_key_gradients(d, Floats::of(overlaps));

    // The gradient of log a is <G, S> - v dv, and <G, S> is the next step's gradient plus q dq.
    // That sum's rounding errors would grow with the length, so it starts anew at each anchor.
    const Floats grad_log_decay = rows_of(grads.log_decay);
    double running = 0;
    for (int64_t t = length_ - 1; t >= 0; --t) {
      running = is_anchor(t) ? simd_->sum(Floats::of(overlaps).row(t / anchor_steps), key_.columns)
                             : running + dot(query_, d.query, t);
      running -= dot(value_, d.value, t);
      grad_log_decay(t, 0) = static_cast<float>(running);
    }
    grad_log_decay(0, 0) = 0;  // There is no state yet to decay.
  }

 private:
  struct Gradients {
    Floats out, query, key, value;
  };

  static constexpr int64_t anchor_steps = 32;
  static bool is_anchor(int64_t t) { return (t + 1) % anchor_steps == 0; }

  /// This head's rows of `x`, which is [steps, heads] or [steps, heads, width].
  Floats rows_of(const Tensor& x) const {
    const int64_t head = head_ / (heads_ / x.size(1));
    return {x.data<float>() + first_ * x.stride(0) + head * x.stride(1), length_,
            x.rank() == 3 ? x.size(2) : 1, x.stride(0)};
  }

  /// The last step stands in for the one after it, whose part in a pass is unused or zero.
  int64_t after(int64_t t) const { return std::min(t + 1, length_ - 1); }
  float decay_after(int64_t t) const { return t + 1 < length_ ? decay_(t + 1, 0) : 0; }

  double dot(const Floats& a, const Floats& b, int64_t t) const {
    return simd_->centred_dot(a.row(t), 0, b.row(t), 0, a.columns);
  }

  void each_strip(int64_t rows, int64_t columns, const auto& visit) const {
    const int64_t width = strip_vectors * simd_->width;
    for (int64_t first = 0; first < columns; first += width) {
      visit(Strip(*simd_, rows, first, std::min(width, columns - first)));
    }
  }

  void value_gradients(const Gradients& d, const Floats& grad_strength) const {
    each_strip(key_.columns, value_.columns, [&](const Strip& strip) {
      StripRow erased{};
      StripRow grad_delta{};
      for (int64_t t = length_ - 1; t >= 0; --t) {
        simd_->write_twice_and_read(strip.state(), decay_after(t),
                                    {StateWrite{key_.row(after(t)), erased.data()},
                                     {query_.row(t), strip.load(d.out.row(t)).data()}},
                                    {StateRead{key_.row(t), grad_delta.data()}});
        strip.store(d.value.row(t), grad_delta.data());
        erased = strip.load(d.value.row(t), -decay_(t, 0) * strength_(t, 0));
      }
    });
    for (int64_t t = 0; t < length_; ++t) {
      grad_strength(t, 0) = static_cast<float>(dot(d.value, errors_, t));
      simd_->rescale(d.value.row(t), strength_(t, 0), 0, d.value.columns);
    }
  }

  /// Each row of `overlaps` gets an anchor's <G, S>, as one term for each row of the state.
  void query_and_key_gradients(const Gradients& d, const Floats& overlaps) const {
    each_strip(value_.columns, key_.columns, [&](const Strip& strip) {
      const Floats& state = strip.state();
      const int64_t elements = state.rows * state.columns;
      const Tensor memory = empty({overlaps.rows, elements});
      const Floats anchors = Floats::of(memory);
      StripRow read{};
      StripRow recalled{};
      for (int64_t t = 0; t < length_; ++t) {
        strip.store(d.key.row(t), StripRow{}.data());
        strip.add(d.key.row(t), -decay_(t, 0), recalled);
        simd_->write_and_read_twice(
            state, decay_(t, 0),
            {StateWrite{errors_.row(t), strip.load(key_.row(t), strength_(t, 0)).data()}},
            {StateRead{d.out.row(t), read.data()}, {d.value.row(after(t)), recalled.data()}});
        strip.store(d.query.row(t), read.data());
        if (is_anchor(t)) std::copy_n(state.data, elements, anchors.row(t / anchor_steps));
      }

      std::fill_n(state.data, elements, 0.F);
      for (int64_t t = length_ - 1; t >= 0; --t) {
        simd_->write_twice_and_read(
            state, decay_after(t),
            {StateWrite{d.value.row(after(t)),
                        strip.load(key_.row(after(t)), -decay_after(t)).data()},
             {d.out.row(t), strip.load(query_.row(t)).data()}},
            {StateRead{errors_.row(t), read.data()}});
        strip.add(d.key.row(t), strength_(t, 0), read);
        if (!is_anchor(t)) continue;
        float* anchor = anchors.row(t / anchor_steps);
        simd_->multiply(anchor, state.data, elements);
        simd_->sum_rows(read.data(), anchor, state.rows, state.columns, state.columns);
        strip.store(overlaps.row(t / anchor_steps), read.data());
      }
    });
  }

  const Simd* simd_ = &simd();
  int64_t first_, length_, head_, heads_;
  Floats query_, key_, value_, errors_, decay_, strength_;
};

/// Each sequence's first row, and then the end of the last.
std::vector<int64_t> sequence_starts(const std::vector<int64_t>& lengths) {
  std::vector<int64_t> starts{0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(starts));
  return starts;
}

/// Calls `visit(head, i)`, where i counts the heads of all sequences. A thread takes a head through
/// every sequence, so that unequal lengths leave none idle.
void each_delta_head(const DeltaRuleArgs& args,
                     const std::function<void(const DeltaHead&, int64_t)>& visit) {
  const std::vector<int64_t> starts = sequence_starts(args.lengths);
  const int64_t heads = args.value.size(1);
  parallel_for(heads, args.value.numel() / heads * args.key.size(2) / 2,
               [&](int64_t begin, int64_t end) {
                 for (int64_t head = begin; head < end; ++head) {
                   for (int64_t i = 0; i < std::ssize(args.lengths); ++i) {
                     visit(DeltaHead(args, starts[i], args.lengths[i], head), i * heads + head);
                   }
                 }
               });
}

}  // namespace

void delta_rule(const DeltaRuleArgs& args, const Tensor& out) {
  each_delta_head(args, [&](const DeltaHead& head, int64_t i) {
    head.forward(out, args.state.defined() ? Floats::of(args.state, i) : Floats{});
  });
}

void delta_rule_backward(const DeltaRuleArgs& args, const Tensor& grad,
                         const DeltaRuleInputs& grads) {
  each_delta_head(args, [&](const DeltaHead& head, int64_t) { head.backward(grad, grads); });
}

void causal_filter(const CausalFilterArgs& args, const Tensor& out) {
  const std::vector<int64_t> starts = sequence_starts(args.lengths);
  const Floats x = Floats::of(args.x);
  const Floats taps = Floats::of(args.taps);
  parallel_for(x.rows, x.columns * taps.rows, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      const auto next = std::ranges::upper_bound(starts, t);
      const int64_t reach = std::min(taps.rows, args.reverse ? next[0] - t : t - next[-1] + 1);
      float* sums = Floats::of(out).row(t);
      std::fill_n(sums, x.columns, 0.F);
      for (int64_t delay = 0; delay < reach; ++delay) {
        simd().add_product(sums, x.row(args.reverse ? t + delay : t - delay),
                           taps.row(taps.rows - 1 - delay), x.columns);
      }
    }
  });
}

}  // namespace troupe::cpu
