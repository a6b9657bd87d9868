#include "graph.hpp"

#include "check.hpp"
#include "kernels/kernels.hpp"
#include "runtime_names.hpp"
#include "scopes.hpp"

namespace troupe::gpu {
namespace {

class GraphRecording final : public Recording {
 public:
  GraphRecording(Device device, cudaGraph_t graph, GraphResources resources)
      : device_(device), held_(std::make_shared<Held>()) {
    held_->resources = std::move(resources);
    held_->device = device.index;
    check(cudaGraphInstantiate(&held_->executable, graph, 0), "preparing a graph");
  }

  void replay() override {
    launch(device_, [device = device_, held = held_] {
      const UseDevice use(device.index);
      Queue& queue = Queue::current(device);
      queue.expect_live("replaying a graph");
      for (const BlockPtr& block : held->resources.blocks) block->use_on(queue.lane());
      if (held->resources.fault) queue.watch(held->resources.fault);
      check(cudaGraphLaunch(held->executable, queue.lane().stream()), "replaying a graph");
    });
  }

 private:
  /// May be freed while a replay runs: CUDA lets a launched graph run to its end, and the blocks
  /// remember the lanes that it ran on.
  struct Held {
    ~Held() {
      if (executable != nullptr) release_on(device, [this] { cudaGraphExecDestroy(executable); });
    }

    GraphResources resources;
    int device = 0;
    cudaGraphExec_t executable = nullptr;
  };

  Device device_;
  std::shared_ptr<Held> held_;
};

/// The graph that `stream` records into, and the nodes that its next node will depend on.
struct CapturePoint {
  explicit CapturePoint(cudaStream_t stream) {
    cudaStreamCaptureStatus status{};
    check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &last, &edges, &count),
          "capturing a graph");
    if (status != cudaStreamCaptureStatusActive) throw Error("an earlier error ended the capture");
  }

  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* last = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
};

}  // namespace

std::unique_ptr<Recording> Capture::record(Queue& queue, const Backend::Work& work) {
  queue.expect_live("capturing a graph");
  const UseDevice use(queue.gpu().index());
  cudaGraph_t created = nullptr;
  check(cudaGraphCreate(&created, 0), "making a graph");
  Capture capture(queue, created);
  queue.run_in({.capture = &capture}, [&] { capture.record_into(created, work); });
  return std::make_unique<GraphRecording>(queue.gpu().device(), created,
                                          std::move(capture.resources_));
}

void Capture::record_into(cudaGraph_t graph, const Backend::Work& work) {
  const auto lane = Lane::take(queue_.gpu().index(), Lane::Use::capture);
  check(cudaStreamBeginCaptureToGraph(lane->stream(), graph, nullptr, nullptr, 0,
                                      cudaStreamCaptureModeThreadLocal),
        "starting a capture");
  levels_.push_back({lane, {}});
  const auto finish = [&] {
    auto pool = std::move(levels_.back().pool);
    levels_.pop_back();
    if (!levels_.empty()) levels_.back().pool.merge(pool);
    cudaGraph_t same = nullptr;
    const cudaError_t status = cudaStreamEndCapture(lane->stream(), &same);
    // The driver frees a graph whose capture fails.
    if (status != cudaSuccess && graph == graph_.get()) static_cast<void>(graph_.release());
    return status;
  };
  try {
    work();
  } catch (...) {
    finish();
    cudaGetLastError();
    throw;
  }
  check(finish(), "ending a capture");
}

BlockPtr Capture::allocate(int64_t bytes) {
  auto& pool = levels_.back().pool;
  const auto [first, last] = pool.equal_range(Allocator::capacity_for(bytes));
  for (auto entry = first; entry != last; ++entry) {
    if (entry->second.use_count() == 1) return entry->second.lock();  // Only the graph has it.
  }
  BlockPtr block = queue_.gpu().memory().allocate(bytes, queue_.lane());
  hold(block);
  pool.emplace(block->capacity(), block);
  return block;
}

const BlockPtr& Capture::fault() {
  if (!resources_.fault) hold(resources_.fault = queue_.gpu().new_fault(queue_.lane()));
  return resources_.fault;
}

cudaGraphConditionalHandle Capture::new_condition(const Tensor& value) const {
  cudaGraphConditionalHandle condition = 0;
  check(cudaGraphConditionalHandleCreate(&condition, CapturePoint(stream()).graph, 0, 0),
        "making a condition");
  set_condition(condition, value);
  return condition;
}

std::vector<cudaGraph_t> Capture::add_conditional(cudaGraphConditionalHandle condition,
                                                  cudaGraphConditionalNodeType type,
                                                  unsigned bodies) const {
  cudaGraphNodeParams parameters{};
  parameters.type = cudaGraphNodeTypeConditional;
  parameters.conditional = {.handle = condition, .type = type, .size = bodies};
  const CapturePoint point(stream());
  cudaGraphNode_t node = nullptr;
  check(cudaGraphAddNode(&node, point.graph, point.last, point.edges, point.count, &parameters),
        "adding a condition");
  check(cudaStreamUpdateCaptureDependencies(stream(), &node, nullptr, 1,
                                            cudaStreamSetCaptureDependencies),
        "adding a condition");
  return {parameters.conditional.phGraph_out, parameters.conditional.phGraph_out + bodies};
}

void Capture::branch(const Tensor& condition, const Backend::Work& then,
                     const Backend::Work& otherwise) {
  const UseDevice use(queue_.gpu().index());
  const auto bodies = add_conditional(new_condition(condition), cudaGraphCondTypeIf, 2);
  record_into(bodies[0], then);
  record_into(bodies[1], otherwise);
}

void Capture::loop(const Tensor& condition, const Backend::Work& body) {
  const UseDevice use(queue_.gpu().index());
  const cudaGraphConditionalHandle again = new_condition(condition);
  record_into(add_conditional(again, cudaGraphCondTypeWhile, 1)[0], [&] {
    body();
    set_condition(again, condition);
  });
}

}  // namespace troupe::gpu
