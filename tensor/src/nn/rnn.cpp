// Each layer multiplies all its inputs in one product, and then steps through time. Within this
// file, sequences are [time, batch, features].

#include "troupe/tensor/rnn.hpp"

#include <cmath>

#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::nn {
namespace {

void check_rnn_sizes(std::string_view name, int64_t input_size, int64_t hidden_size,
                     const RnnOptions& options) {
  if (input_size < 1 || hidden_size < 1 || options.num_layers < 1) {
    throw InputError(
        "{}: the input size is {}, the hidden size {} and num_layers {}; make each at least 1",
        name, input_size, hidden_size, options.num_layers);
  }
  if (std::isnan(options.dropout) || options.dropout < 0 || options.dropout > 1) {
    throw InputError("{}: the dropout is {}; use a probability from 0 to 1", name, options.dropout);
  }
  if (options.proj_size < 0 || options.proj_size >= hidden_size) {
    throw InputError(
        "{}: proj_size is {}; use 0 for no projection, or less than the hidden size {}", name,
        options.proj_size, hidden_size);
  }
}

/// [time, batch, 1]: whether each step is within its sequence's length.
Tensor real_steps(std::string_view name, const Tensor& sequences, const Tensor& lengths) {
  if (lengths.shape() != Shape{sequences.size(1)}) {
    throw ShapeError("{}: the lengths are {}; give one for each of the {} sequences", name,
                     lengths.shape(), sequences.size(1));
  }
  const Device device = sequences.device();
  const Tensor ends = as_index(name, lengths).to(device);
  backend(device).refuse_any(logical_or(ends<1, ends> sequences.size(0)),
                             "GRU or LSTM: the length of sequence {} is out of range; use a length "
                             "from 1 to the input's number of steps");
  return (arange(sequences.size(0), device).unsqueeze(1) < ends).unsqueeze(2);
}

}  // namespace

Rnn::Rnn(std::string_view name, int64_t gates, int64_t input_size, int64_t hidden_size,
         const RnnOptions& options)
    : name_(name), input_size_(input_size), hidden_size_(hidden_size), options_(options) {
  check_rnn_sizes(name, input_size, hidden_size, options);
  const double bound = 1 / std::sqrt(static_cast<double>(hidden_size));
  const int64_t directions = options.bidirectional ? 2 : 1;
  const int64_t rows = Shape{gates, hidden_size}.product();
  for (int64_t i = 0; i < options.num_layers * directions; ++i) {
    const auto add = [&](std::string_view kind, const Shape& shape) {
      return add_parameter(
          fmt::format("{}_l{}{}", kind, i / directions, i % directions == 1 ? "_reverse" : ""),
          shape, init::uniform(-bound, bound));
    };
    Cell& cell = cells_.emplace_back();
    cell.weight_ih =
        add("weight_ih", {rows, i < directions ? input_size : directions * state_size(0)});
    cell.weight_hh = add("weight_hh", {rows, state_size(0)});
    if (options.bias) {
      cell.bias_ih = add("bias_ih", {rows});
      cell.bias_hh = add("bias_hh", {rows});
    }
    if (options.proj_size > 0) cell.weight_hr = add("weight_hr", {options.proj_size, hidden_size});
  }
}

int64_t Rnn::state_size(size_t part) const {
  return part == 0 && options_.proj_size > 0 ? options_.proj_size : hidden_size_;
}

/// One part of the state, for each cell. Zeros have the weights' type, so that under bf16 precision
/// a state adds up in f32.
Tensors Rnn::first_states(const Tensor& sequences, const Tensor& given, size_t part) const {
  const Shape shape{std::ssize(cells_), sequences.size(1), state_size(part)};
  if (!given.defined()) return unbind(zeros(shape, cells_.front().weight_hh.options()));
  if (given.shape() != shape) {
    throw ShapeError("{}: the state {} is {}; give (layers * directions, batch, size), which is {}",
                     name_, part == 0 ? "h" : "c", given.shape(), shape);
  }
  product_type(name_, {sequences, given});  // Only to check that they may be mixed.
  return unbind(given);
}

Tensor Rnn::sweep(const Cell& cell, const Tensor& sequences, const Tensor& is_real, bool reverse,
                  Tensors& state) const {
  const Tensors inputs = unbind(linear(sequences, cell.weight_ih, cell.bias_ih));
  Tensors outputs(inputs.size());
  for (int64_t i = 0; i < std::ssize(inputs); ++i) {
    const int64_t t = reverse ? std::ssize(inputs) - 1 - i : i;
    Tensors next = step(cell, inputs[t], state);
    for (size_t part = 0; is_real.defined() && part < next.size(); ++part) {
      next[part] = where(is_real[t], next[part], state[part]);
    }
    state = std::move(next);
    outputs[t] = state.front();
  }
  return is_real.defined() ? where(is_real, stack(outputs), 0) : stack(outputs);
}

Tensor Rnn::run(const Tensor& x, Tensors& state, const Tensor& lengths) const {
  note_read();
  if (x.rank() != 3 || x.size(2) != input_size_ || x.size(options_.batch_first ? 1 : 0) == 0) {
    throw ShapeError("{}: the input is {}; give ({}, {}), with at least one step", name_, x.shape(),
                     options_.batch_first ? "batch, time" : "time, batch", input_size_);
  }
  Tensor sequences = options_.batch_first ? x.transpose(0, 1) : x;
  const Tensor is_real = lengths.defined() ? real_steps(name_, sequences, lengths) : Tensor();
  // Padding may hold anything, and a NaN there would reach the weights' gradients.
  if (is_real.defined()) sequences = where(is_real, sequences, 0);
  std::vector<Tensors> by_cell(cells_.size());
  for (size_t part = 0; part < state.size(); ++part) {
    for (size_t i = 0; const Tensor& first : first_states(sequences, state[part], part)) {
      by_cell[i++].push_back(first);
    }
  }

  for (size_t i = 0; i < cells_.size(); i += options_.bidirectional ? 2 : 1) {
    const Tensor input = i == 0 ? sequences : dropout(sequences, options_.dropout, is_training());
    sequences = sweep(cells_[i], input, is_real, false, by_cell[i]);
    if (!options_.bidirectional) continue;
    sequences = cat({sequences, sweep(cells_[i + 1], input, is_real, true, by_cell[i + 1])}, 2);
  }

  for (size_t part = 0; part < state.size(); ++part) {
    Tensors last;
    for (const Tensors& parts : by_cell) last.push_back(parts[part]);
    state[part] = stack(last);
  }
  return options_.batch_first ? sequences.transpose(0, 1) : sequences;
}

GRU::GRU(int64_t input_size, int64_t hidden_size, const RnnOptions& options)
    : Rnn("GRU", 3, input_size, hidden_size, options) {
  if (options.proj_size != 0) {
    throw InputError("GRU: proj_size is {}, but only an LSTM has a projection; use 0",
                     options.proj_size);
  }
}

GRU::Result GRU::operator()(const Tensor& x, const Tensor& h, const Tensor& lengths) const {
  Tensors state{h};
  const Tensor output = run(x, state, lengths);
  return {output, state[0]};
}

Tensors GRU::step(const Cell& cell, const Tensor& input, const Tensors& state) const {
  const Tensor& h = state[0];
  const std::vector<int64_t> sizes{2 * h.size(1), h.size(1)};
  const Tensors from_input = split(input, sizes, 1);
  const Tensors from_state = split(linear(h, cell.weight_hh, cell.bias_hh), sizes, 1);
  const Tensors gates = chunk(sigmoid(from_input[0] + from_state[0]), 2, 1);
  const Tensor& reset = gates[0];
  const Tensor& update = gates[1];
  const Tensor candidate = tanh(from_input[1] + reset * from_state[1]);
  return {candidate + update * (h - candidate)};
}

LSTM::LSTM(int64_t input_size, int64_t hidden_size, const RnnOptions& options)
    : Rnn("LSTM", 4, input_size, hidden_size, options) {}

LSTM::Result LSTM::operator()(const Tensor& x, const State& state, const Tensor& lengths) const {
  Tensors parts{state.h, state.c};
  const Tensor output = run(x, parts, lengths);
  return {output, {parts[0], parts[1]}};
}

Tensors LSTM::step(const Cell& cell, const Tensor& input, const Tensors& state) const {
  const Tensors gates = chunk(input + linear(state[0], cell.weight_hh, cell.bias_hh), 4, 1);
  const Tensor admitted = sigmoid(gates[0]) * tanh(gates[2]);
  const Tensor c = sigmoid(gates[1]) * state[1] + admitted;
  const Tensor h = sigmoid(gates[3]) * tanh(c);
  return {cell.weight_hr.defined() ? linear(h, cell.weight_hr) : h, c};
}

}  // namespace troupe::nn
