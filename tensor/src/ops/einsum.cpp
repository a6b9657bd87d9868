// An equation becomes a series of batched matrix products, each of two terms.

#include <algorithm>
#include <limits>
#include <map>

#include "ops/operand_types.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

/// One character for each dimension. A letter stands for itself, and the dimensions under an
/// ellipsis are the digits up to `last_digit`, so that they line up from the right.
using Labels = std::string;
constexpr char last_digit = '0' + max_rank - 1;

bool has_label(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

Labels labels_where(Labels labels, const auto& is_kept) {
  std::erase_if(labels, [&](char label) { return !is_kept(label); });
  return labels;
}

class EinsumEquation {
 public:
  EinsumEquation(const std::string& text, const Tensors& operands) : text_(text) {
    const std::string compact = labels_where(text, [](char c) { return c != ' '; });
    const size_t arrow = compact.find("->");
    read_inputs(compact.substr(0, arrow), operands);
    for (size_t i = 0; i < inputs.size(); ++i) note_sizes(inputs[i], operands[i]);
    output =
        arrow == std::string::npos ? implicit_output() : read_output(compact.substr(arrow + 2));
  }

  std::vector<Labels> inputs;
  Labels output;
  std::map<char, int64_t> sizes;  ///< After broadcasting.

 private:
  std::string error(const std::string& reason) const {
    return fmt::format("einsum: in '{}', {}", printable(text_), reason);
  }

  /// The letters of `part`, with `hidden` digits in place of its ellipsis if it has one.
  Labels spell_out(std::string part, int hidden) const {
    const size_t dots = part.find("...");
    if (dots != std::string::npos) part.erase(dots, 3);
    for (const char c : part) {
      if ((c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z')) continue;
      throw InputError(error(
          fmt::format("'{}' is out of place; use letters and at most one '...' for each tensor",
                      printable({&c, 1}))));
    }
    for (int i = 0; dots != std::string::npos && i < hidden; ++i) {
      part.insert(dots, 1, static_cast<char>(last_digit - i));
    }
    return part;
  }

  void read_inputs(const std::string& list, const Tensors& operands) {
    if (const auto count = std::ranges::count(list, ',') + 1; count != std::ssize(operands)) {
      throw InputError(error(
          fmt::format("the inputs are {}, but the operands are {}; give one tensor for each input",
                      count, operands.size())));
    }
    for (size_t start = 0; const Tensor& x : operands) {
      const std::string part = list.substr(start, list.find(',', start) - start);
      start += part.size() + 1;
      const int hidden = x.rank() - static_cast<int>(spell_out(part, 0).size());
      if (std::ssize(inputs.emplace_back(spell_out(part, hidden))) != x.rank()) {
        throw ShapeError(error(
            fmt::format("'{}' does not fit {}; give a letter for each dimension, or '...' for some",
                        part, x.shape())));
      }
      hidden_ = std::max(hidden_, hidden);
    }
  }

  void note_sizes(const Labels& labels, const Tensor& x) {
    for (int dim = 0; dim < x.rank(); ++dim) {
      const char label = labels[dim];
      const int64_t size = x.size(dim);
      int64_t& known = sizes.try_emplace(label, size).first->second;
      const int64_t own = x.size(static_cast<int>(labels.find(label)));
      if (size != own || (size != known && size != 1 && known != 1)) {
        throw ShapeError(error(fmt::format("'{}' stands for the sizes {} and {}; make them equal",
                                           label <= last_digit ? "..." : Labels(1, label),
                                           size != own ? own : known, size)));
      }
      if (size != 1) known = size;
    }
  }

  /// The ellipsis, and then the letters that appear once, in alphabetical order.
  Labels implicit_output() const {
    Labels labels;
    for (const auto& [label, size] : sizes) {
      int64_t uses = 0;
      for (const Labels& input : inputs) uses += std::ranges::count(input, label);
      if (label <= last_digit || uses == 1) labels += label;
    }
    return labels;
  }

  Labels read_output(const std::string& part) const {
    Labels labels = spell_out(part, hidden_);
    for (const char label : labels) {
      if (sizes.contains(label) && std::ranges::count(labels, label) == 1) continue;
      throw InputError(error(fmt::format(
          "the output's '{}' is repeated or in no input; list letters of the inputs, once each",
          label)));
    }
    return labels;
  }

  std::string text_;
  int hidden_ = 0;  // The most dimensions under one ellipsis.
};

/// A tensor with a different label for each dimension. It has no dimension of size 1: an operand
/// that is broadcast along a label does not have that label.
struct EinsumTerm {
  Tensor tensor;
  Labels labels;

  static EinsumTerm of(Tensor x, Labels labels) {
    for (int dim = x.rank() - 1; dim >= 0; --dim) {
      if (x.size(dim) != 1) continue;
      x = x.squeeze(dim);
      labels.erase(dim, 1);
    }
    EinsumTerm term{x, labels};
    for (const char label : labels) {
      while (std::ranges::count(term.labels, label) > 1) term.take_diagonal(label);
    }
    return term;
  }

  int dim_of(char label) const { return static_cast<int>(labels.find(label)); }

  Shape sizes_of(const Labels& some) const {
    Shape shape;
    for (const char label : some) shape.push_back(tensor.size(dim_of(label)));
    return shape;
  }

  Tensor ordered(const Labels& all) const {
    Dims order;
    for (const char label : all) order.push_back(dim_of(label));
    return tensor.permute(order);
  }

  /// Three dimensions, each of which merges a group of the labels.
  Tensor grouped(const Labels& batch, const Labels& rows, const Labels& columns) const {
    return ordered(batch + rows + columns)
        .reshape(
            {sizes_of(batch).product(), sizes_of(rows).product(), sizes_of(columns).product()});
  }

  /// Merges the first and the last dimension with `label` into their diagonal.
  void take_diagonal(char label) {
    const int first = dim_of(label);
    const auto last = static_cast<int>(labels.rfind(label));
    Dims order;
    for (int dim = 0; dim < tensor.rank(); ++dim) {
      if (dim != first && dim != last) order.push_back(dim);
    }
    order.push_back(first);
    order.push_back(last);
    tensor = tensor.permute(order).flatten(-2).slice(-1, 0, INT64_MAX, tensor.size(first) + 1);
    labels.erase(last, 1).erase(first, 1) += label;
  }

  void sum_all_but(const Labels& needed) {
    Dims dims;
    for (const char label : labels) {
      if (!has_label(needed, label)) dims.push_back(dim_of(label));
    }
    if (dims.empty()) return;
    tensor = sum(tensor, Over(dims)).to(tensor.dtype());
    labels = labels_where(labels, [&](char label) { return has_label(needed, label); });
  }
};

/// The labels of the output, and of all the terms except two.
Labels needed_beside(const std::vector<EinsumTerm>& terms, size_t a, size_t b, Labels output) {
  for (size_t i = 0; i < terms.size(); ++i) {
    if (i != a && i != b) output += terms[i].labels;
  }
  return output;
}

/// The two terms whose product frees the most elements; of equally good pairs, the first. It
/// depends only on the shapes, and so does the order of all additions.
std::pair<size_t, size_t> cheapest_pair(const std::vector<EinsumTerm>& terms,
                                        const EinsumEquation& equation) {
  std::pair<size_t, size_t> best{0, 1};
  double least_growth = std::numeric_limits<double>::infinity();
  for (size_t a = 0; a < terms.size(); ++a) {
    for (size_t b = a + 1; b < terms.size(); ++b) {
      const Labels needed = needed_beside(terms, a, b, equation.output);
      const Labels own = terms[a].labels + terms[b].labels;
      double growth = 1;
      for (const auto& [label, size] : equation.sizes) {
        if (has_label(own, label) && has_label(needed, label)) growth *= static_cast<double>(size);
      }
      growth -= static_cast<double>(terms[a].tensor.numel() + terms[b].tensor.numel());
      if (growth < least_growth) best = {a, b};
      least_growth = std::min(least_growth, growth);
    }
  }
  return best;
}

/// Multiplies two terms, and sums over the labels that they share and that are not `needed`.
EinsumTerm contract(const EinsumTerm& a, const EinsumTerm& b, const Labels& needed) {
  const Labels shared = labels_where(a.labels, [&](char c) { return has_label(b.labels, c); });
  const auto is_own = [&](char c) { return !has_label(shared, c); };
  const Labels batch = labels_where(shared, [&](char c) { return has_label(needed, c); });
  const Labels summed = labels_where(shared, [&](char c) { return !has_label(needed, c); });
  const Labels rows = labels_where(a.labels, is_own);
  const Labels columns = labels_where(b.labels, is_own);

  const Tensor left = a.grouped(batch, rows, summed);
  const Tensor right = b.grouped(batch, summed, columns);
  Shape shape = a.sizes_of(batch + rows);
  for (const int64_t size : b.sizes_of(columns)) shape.push_back(size);
  const Tensor result = summed.empty() ? left * right : matmul(left, right);
  return {result.reshape(shape), batch + rows + columns};
}

}  // namespace

Tensor einsum(const std::string& equation, const Tensors& operands) {
  const EinsumEquation parsed(equation, operands);
  std::vector<EinsumTerm> terms;
  for (const Tensor& x : operands) {
    product_type("einsum", {operands.front(), x});  // Only to check that they may be mixed.
    terms.push_back(EinsumTerm::of(x, parsed.inputs[terms.size()]));
  }
  for (size_t i = 0; i < terms.size(); ++i) {
    terms[i].sum_all_but(needed_beside(terms, i, i, parsed.output));
  }
  while (terms.size() > 1) {
    const auto [a, b] = cheapest_pair(terms, parsed);
    terms[a] = contract(terms[a], terms[b], needed_beside(terms, a, b, parsed.output));
    terms.erase(terms.begin() + static_cast<std::ptrdiff_t>(b));
  }

  const EinsumTerm& last = terms.front();
  Shape shape;
  for (const char label : parsed.output) shape.push_back(parsed.sizes.at(label));
  const auto is_kept = [&](char label) { return has_label(last.labels, label); };
  return last.ordered(labels_where(parsed.output, is_kept)).reshape(shape);
}

}  // namespace troupe
