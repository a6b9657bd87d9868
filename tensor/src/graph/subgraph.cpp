#include "graph/subgraph.hpp"

#include <algorithm>
#include <set>

#include "core/history.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/sweep.hpp"

namespace troupe::autograd {

Subgraph::Subgraph() : since_(next_sequence()) {}

std::vector<Edge> Subgraph::add_results(const Tensors& results) {
  std::vector<Edge> roots;
  for (const Tensor& result : results) {
    roots.push_back(is_recorded({result}) ? gradient_edge(result) : Edge{});
  }
  std::set<const Node*> seen;
  for (std::vector<Edge> open = roots; !open.empty();) {
    const Edge edge = std::move(open.back());
    open.pop_back();
    const Node* node = edge.node.get();
    if (node == nullptr) continue;
    if (node->sequence() < since_ || dynamic_cast<const Accumulator*>(node) != nullptr) {
      if (std::ranges::count(exits_, edge) == 0) exits_.push_back(edge);
    } else if (seen.insert(node).second) {
      std::ranges::copy(node->next_edges(), std::back_inserter(open));
    }
  }
  return roots;
}

Tensors Subgraph::stand_ins(Device device) const {
  Tensors tensors;
  const Tensor blank = empty({0}, device);
  for (const auto& [node, output] : exits_) tensors.push_back(attach(blank, node, output));
  return tensors;
}

Tensors Subgraph::backward(const std::vector<Edge>& roots, const Tensors& grads) const {
  Sweep sweep({.retain_graph = true});
  sweep.stop_at(exits_);
  sweep.feed(roots, grads);
  sweep.finish();
  return sweep.at_exits();
}

}  // namespace troupe::autograd
