#pragma once

// Recurrent layers, with PyTorch's parameter names, shapes and initial distributions.

#include <cstdint>
#include <string_view>
#include <vector>

#include "troupe/tensor/module.hpp"

namespace troupe::nn {

struct RnnOptions {
  int64_t num_layers = 1;
  bool bias = true;
  /// Whether sequences are [batch, time, features], and not [time, batch, features]. A pipeline
  /// divides the first dimension into microbatches, so its layers need this.
  bool batch_first = false;
  double dropout = 0;  ///< In training, on the output of each layer but the last.
  bool bidirectional = false;
  int64_t proj_size = 0;  ///< For an LSTM: if positive, h is projected down to this size.
};

/// What `GRU` and `LSTM` share. Their states are [layers * directions, batch, size], whatever
/// `batch_first` says, and an undefined first state stands for zeros. The output has each
/// direction's h side by side.
///
/// `lengths` is optional: [batch] integers from 1 to the time, for sequences that are padded at the
/// end. It does what PyTorch's packed sequences do: padding changes no state, and gives zeros.
class Rnn : public Module {
 protected:
  /// The weights of one layer in one direction.
  struct Cell {
    Tensor weight_ih, weight_hh, bias_ih, bias_hh, weight_hr;
  };

  /// `name` must last, as a string literal does.
  Rnn(std::string_view name, int64_t gates, int64_t input_size, int64_t hidden_size,
      const RnnOptions& options);

  /// Returns the output, and leaves the last state in `state`, which has h first.
  Tensor run(const Tensor& x, Tensors& state, const Tensor& lengths) const;

  /// The state after one step. `input` has been multiplied by `weight_ih` already.
  virtual Tensors step(const Cell& cell, const Tensor& input, const Tensors& state) const = 0;

 private:
  int64_t state_size(size_t part) const;
  Tensors first_states(const Tensor& sequences, const Tensor& given, size_t part) const;
  Tensor sweep(const Cell& cell, const Tensor& sequences, const Tensor& is_real, bool reverse,
               Tensors& state) const;

  std::string_view name_;
  int64_t input_size_;
  int64_t hidden_size_;
  RnnOptions options_;
  std::vector<Cell> cells_;
};

///     auto [output, h] = gru(x);
class GRU : public Rnn {
 public:
  struct Result {
    Tensor output, h;
  };

  GRU(int64_t input_size, int64_t hidden_size, const RnnOptions& options = {});
  Result operator()(const Tensor& x, const Tensor& h = {}, const Tensor& lengths = {}) const;

 private:
  Tensors step(const Cell& cell, const Tensor& input, const Tensors& state) const override;
};

///     auto [output, state] = lstm(x);
///     Tensor more = lstm(next, state).output;
class LSTM : public Rnn {
 public:
  struct State {
    Tensor h, c;
  };
  struct Result {
    Tensor output;
    State state;
  };

  LSTM(int64_t input_size, int64_t hidden_size, const RnnOptions& options = {});
  Result operator()(const Tensor& x, const State& state = {}, const Tensor& lengths = {}) const;

 private:
  Tensors step(const Cell& cell, const Tensor& input, const Tensors& state) const override;
};

}  // namespace troupe::nn
