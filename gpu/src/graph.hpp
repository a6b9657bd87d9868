#pragma once

#include <list>
#include <map>
#include <memory>
#include <set>

#include "queue.hpp"

namespace troupe::gpu {

/// What a graph needs for as long as it may run.
struct GraphResources {
  std::set<BlockPtr> blocks;
  std::set<std::shared_ptr<const void>> plans;
  BlockPtr fault;  ///< Null if none of the graph's kernels can report a fault.
};

/// A CUDA graph while it is being recorded. The graph, and the body of each branch or loop, are
/// captured on streams of their own. So the queue's stream, on which other threads may record
/// events, is never in capture mode.
class Capture {
 public:
  static std::unique_ptr<Recording> record(Queue& queue, const Backend::Work& work);

  void branch(const Tensor& condition, const Backend::Work& then, const Backend::Work& otherwise);
  void loop(const Tensor& condition, const Backend::Work& body);

  cudaStream_t stream() const { return levels_.back().lane->stream(); }
  /// From the graph's own pool.
  BlockPtr allocate(int64_t bytes);
  void hold(const BlockPtr& block) { resources_.blocks.insert(block); }
  void hold_plan(std::shared_ptr<const void> plan) { resources_.plans.insert(std::move(plan)); }
  const BlockPtr& fault();

 private:
  /// The graph, or a body that is being recorded. A level reuses only the blocks that were
  /// allocated in it, because a loop's next iteration may read an outer block that this iteration
  /// has dropped.
  struct Level {
    std::shared_ptr<const Lane> lane;
    std::multimap<int64_t, std::weak_ptr<Block>> pool;  // By capacity.
  };

  Capture(Queue& queue, cudaGraph_t graph) : queue_(queue), graph_(graph, cudaGraphDestroy) {}

  void record_into(cudaGraph_t graph, const Backend::Work& work);
  cudaGraphConditionalHandle new_condition(const Tensor& value) const;
  /// Appends the node, and gives the empty graphs of its bodies.
  std::vector<cudaGraph_t> add_conditional(cudaGraphConditionalHandle condition,
                                           cudaGraphConditionalNodeType type,
                                           unsigned bodies) const;

  Queue& queue_;
  std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph_;
  std::list<Level> levels_;
  GraphResources resources_;
};

}  // namespace troupe::gpu
