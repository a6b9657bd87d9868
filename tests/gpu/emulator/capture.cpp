// The runtime's calls about graphs. A graph is one chain of operations and conditional nodes.

#include "capture.hpp"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "kernel_calls.hpp"
#include "runtime_names.hpp"

namespace troupe::emulator {

struct Condition {  // NOLINT(misc-use-internal-linkage): the structs of CUDA below have one.
  bool has_node = false;
  std::optional<bool> value;  // Set anew for each run of its node.
};

}  // namespace troupe::emulator

struct CUgraphNode_st {
  troupe::emulator::Operation operation;
  std::shared_ptr<troupe::emulator::Condition> condition;  // Null for an operation.
  bool loops = false;
  std::vector<std::shared_ptr<CUgraph_st>> bodies;
  std::vector<cudaGraph_t> body_handles;
};

struct CUuserObject_st {
  std::shared_ptr<void> contents;
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<troupe::emulator::Condition>> conditions;
  cudaGraphNode_t last = nullptr;  // What the capturing stream's next node follows.
  std::vector<std::shared_ptr<void>> user_objects;
  bool spoiled = false;
  bool is_freed = false;  // By the driver. It is kept, so that a further use can be reported.
};

struct CUgraphExec_st {
  troupe::emulator::Operation whole;
};

namespace troupe::emulator {
namespace {

thread_local std::vector<cudaStream_t> own_captures;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool follows_chain(const CUgraph_st& graph, const CUgraphNode_st* before) {
  return before == (graph.nodes.empty() ? nullptr : &graph.nodes.back());
}

void run_graph(const CUgraph_st& graph) {
  for (const CUgraphNode_st& node : graph.nodes) {
    if (health() != cudaSuccess) return;
    if (!node.condition) {
      node.operation.run();
      continue;
    }
    const auto holds = [&] {
      if (!node.condition->value) fail("a conditional node runs before its condition is set");
      return std::exchange(node.condition->value, {}).value_or(false);
    };
    if (node.loops) {
      while (holds()) run_graph(*node.bodies[0]);
    } else if (const size_t body = holds() ? 0 : 1; body < node.bodies.size()) {
      run_graph(*node.bodies[body]);
    }
  }
}

/// Collects the accesses of every body, and tells whether the graph is whole.
bool gather(const CUgraph_st& graph, std::vector<Access>& accesses) {
  for (const CUgraphNode_st& node : graph.nodes) {
    accesses.insert(accesses.end(), node.operation.accesses.begin(), node.operation.accesses.end());
    for (const auto& body : node.bodies) {
      if (!gather(*body, accesses)) return false;
    }
  }
  return !graph.spoiled && std::ranges::all_of(graph.conditions, &Condition::has_node);
}

}  // namespace

cudaError_t add_to_capture(cudaStream_t stream, Operation operation) {
  CUgraph_st& graph = *stream->capture;
  if (graph.spoiled) return cudaErrorStreamCaptureInvalidated;
  if (operation.exchange) return spoil_capture(stream);
  if (!follows_chain(graph, graph.last))
    fail(fmt::format("{} does not follow the graph's last node", operation.name));
  graph.last = &graph.nodes.emplace_back(CUgraphNode_st{std::move(operation)});
  return health();
}

cudaError_t spoil_capture(cudaStream_t stream) {
  stream->capture->spoiled = true;
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t refuse_in_capture() {
  if (own_captures.empty() || thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  std::ranges::for_each(own_captures, spoil_capture);
  return cudaErrorStreamCaptureUnsupported;
}

bool may_create(std::string_view what) {
  current_device();
  if (!own_captures.empty()) fail(fmt::format("{} is created during a capture", what));
  return own_captures.empty();
}

void note_run(bool& has_run, std::string_view what, cudaStream_t stream) {
  const Lock lock = lock_machine();
  if (!std::exchange(has_run, true) && stream != nullptr && stream->capture != nullptr) {
    fail(fmt::format("{} first runs during a capture", what));
  }
}

}  // namespace troupe::emulator

namespace emulator = troupe::emulator;

void cudaGraphSetConditional(cudaGraphConditionalHandle handle, unsigned value) {
  std::bit_cast<emulator::Condition*>(handle)->value = value != 0;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, emulator::thread_mode);
  return cudaSuccess;
}

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned /*flags*/) {
  *graph = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  if (graph->is_freed) {
    const emulator::Lock lock = emulator::lock_machine();
    emulator::fail("a graph is destroyed that the driver has freed, when its capture failed");
    return cudaErrorInvalidValue;
  }
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t stream, cudaGraph_t graph,
                                          const cudaGraphNode_t* /*before*/,
                                          const cudaGraphEdgeData* /*edges*/, size_t count,
                                          cudaStreamCaptureMode mode) {
  const emulator::Lock lock = emulator::lock_machine();
  // The global mode would forbid other stages' threads to allocate or wait.
  if (mode != cudaStreamCaptureModeThreadLocal || count != 0) return cudaErrorInvalidValue;
  if (stream->capture != nullptr) return cudaErrorIllegalState;
  stream->capture = graph;
  emulator::own_captures.push_back(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const emulator::Lock lock = emulator::lock_machine();
  if (std::erase(emulator::own_captures, stream) == 0) return cudaErrorStreamCaptureWrongThread;
  *graph = std::exchange(stream->capture, nullptr);
  if (!(*graph)->spoiled) return cudaSuccess;
  std::exchange(*graph, nullptr)->is_freed = true;
  return cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* graph,
                                     const cudaGraphNode_t** last, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  const emulator::Lock lock = emulator::lock_machine();
  if (stream->capture == nullptr || stream->capture->spoiled) {
    *status = stream->capture == nullptr ? cudaStreamCaptureStatusNone
                                         : cudaStreamCaptureStatusInvalidated;
    return cudaSuccess;
  }
  *status = cudaStreamCaptureStatusActive;
  *graph = stream->capture;
  if (last == nullptr) return cudaSuccess;
  *last = &stream->capture->last;
  *edges = nullptr;
  *count = stream->capture->last != nullptr ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t* last,
                                                const cudaGraphEdgeData* /*edges*/, size_t count,
                                                unsigned flags) {
  const emulator::Lock lock = emulator::lock_machine();
  if (stream->capture == nullptr) return cudaErrorIllegalState;
  if (count != 1 || flags != cudaStreamSetCaptureDependencies) return cudaErrorInvalidValue;
  stream->capture->last = *last;
  return cudaSuccess;
}

cudaError_t cudaGraphConditionalHandleCreate(cudaGraphConditionalHandle* handle, cudaGraph_t graph,
                                             unsigned /*initial*/, unsigned flags) {
  if (flags != 0) return cudaErrorInvalidValue;
  graph->conditions.push_back(std::make_shared<emulator::Condition>());
  *handle = std::bit_cast<cudaGraphConditionalHandle>(graph->conditions.back().get());
  return cudaSuccess;
}

cudaError_t cudaGraphAddNode(cudaGraphNode_t* added, cudaGraph_t graph,
                             const cudaGraphNode_t* before, const cudaGraphEdgeData* /*edges*/,
                             size_t count, cudaGraphNodeParams* parameters) {
  cudaConditionalNodeParams& wanted = parameters->conditional;
  const bool loops = wanted.type == cudaGraphCondTypeWhile;
  const auto condition =
      std::ranges::find(graph->conditions, std::bit_cast<emulator::Condition*>(wanted.handle),
                        [](const auto& candidate) { return candidate.get(); });
  if (parameters->type != cudaGraphNodeTypeConditional || condition == graph->conditions.end() ||
      (*condition)->has_node || wanted.size < 1 || wanted.size > (loops ? 1 : 2) ||
      !emulator::follows_chain(*graph, count == 1 ? *before : nullptr)) {
    return cudaErrorInvalidValue;
  }
  (*condition)->has_node = true;
  CUgraphNode_st& node = graph->nodes.emplace_back(CUgraphNode_st{{}, *condition, loops});
  while (node.bodies.size() < wanted.size) {
    node.body_handles.push_back(node.bodies.emplace_back(std::make_shared<CUgraph_st>()).get());
  }
  wanted.phGraph_out = node.body_handles.data();
  *added = &node;
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* contents, cudaHostFn_t destroy,
                                 unsigned references, unsigned /*flags*/) {
  if (references != 1) return cudaErrorInvalidValue;
  *object = new CUuserObject_st{{contents, destroy}};
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned /*count*/) {
  delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object,
                                      unsigned /*count*/, unsigned /*flags*/) {
  graph->user_objects.push_back(object->contents);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  std::vector<emulator::Access> accesses;
  if (!emulator::gather(*graph, accesses)) return cudaErrorInvalidValue;
  const auto copy = std::make_shared<const CUgraph_st>(*graph);
  *executable = new CUgraphExec_st{{"a graph", accesses, [copy] { emulator::run_graph(*copy); }}};
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const emulator::Lock lock = emulator::lock_machine();
  if (stream->capture != nullptr) return emulator::spoil_capture(stream);
  return emulator::issue(lock, stream, executable->whole);
}
