#include "attention/plan.hpp"

#ifdef TROUPE_CUDNN_FRONTEND

#include <unordered_map>

#include <cudnn_frontend.h>

namespace troupe::gpu {

namespace frontend = cudnn_frontend;

struct AttentionPlan::Graph : frontend::graph::Graph {};

namespace {

using Described = std::shared_ptr<frontend::graph::Tensor_attributes>;
using enum AttentionPass::Operand;

void check_frontend(frontend::error_t status) {
  if (status.is_good()) return;
  const std::string message = "cuDNN's attention failed: " + printable(status.get_message());
  if (message.find("_ALLOCATION_FAILED") != std::string::npos) throw OutOfMemory(message);
  throw Error(message);
}

/// An operand's id is its position, from 1.
void describe(const Described& described, const AttentionPass& pass, int operand) {
  const Tensor& x = pass.operands[operand];
  using enum frontend::DataType_t;
  const auto wide = x.dtype() == DType::f32 ? FLOAT : INT32;
  described->set_uid(operand + 1)
      .set_dim({x.shape().begin(), x.shape().end()})
      .set_stride({x.strides().begin(), x.strides().end()})
      .set_data_type(x.dtype() == DType::bf16 ? BFLOAT16 : wide)
      .set_is_virtual(false);
}

class AttentionGraphWriter {
 public:
  AttentionGraphWriter(frontend::graph::Graph& graph, const AttentionPass& pass)
      : graph_(graph), pass_(pass) {}

  void forward() const {
    auto settings = settings_of<frontend::graph::SDPA_attributes>();
    const auto results =
        graph_.sdpa(input(query), input(key), input(value), settings.set_generate_stats(true));
    describe(results[0], pass_, out);
    describe(results[1], pass_, statistics);
  }

  void backward() const {
    auto settings = settings_of<frontend::graph::SDPA_backward_attributes>();
    const auto results =
        graph_.sdpa_backward(input(query), input(key), input(value), input(out), input(grad_out),
                             input(statistics), settings.set_deterministic_algorithm(true));
    for (int i = 0; i < 3; ++i) describe(results[i], pass_, grad_query + i);
  }

 private:
  Described input(int operand) const {
    const auto described = std::make_shared<frontend::graph::Tensor_attributes>();
    describe(described, pass_, operand);
    return graph_.tensor(*described);
  }

  template <class Settings>
  Settings settings_of() const {
    Settings settings;
    settings.set_attn_scale(pass_.scale);
    if (pass_.causal) settings.set_diagonal_band_right_bound(0);
    if (pass_.window > 0) settings.set_diagonal_band_left_bound(static_cast<int>(pass_.window));
    if (pass_.operands[lengths].defined()) {
      const Described each = input(lengths);
      settings.set_padding_mask(true).set_seq_len_q(each).set_seq_len_kv(each);
    }
    return settings;
  }

  frontend::graph::Graph& graph_;
  const AttentionPass& pass_;
};

}  // namespace

bool AttentionPlan::is_available() { return true; }

AttentionPlan::AttentionPlan(const AttentionPass& pass, const CudnnTarget& target) {
  const auto graph = std::make_shared<Graph>();
  graph->set_io_data_type(frontend::DataType_t::BFLOAT16)
      .set_intermediate_data_type(frontend::DataType_t::FLOAT)
      .set_compute_data_type(frontend::DataType_t::FLOAT)
      .set_sm_version(target.architecture);
  if (!target.profile.empty()) {
    const auto properties = std::make_shared<frontend::DeviceProperties>();
    check_frontend(properties->deserialize({target.profile.begin(), target.profile.end()}));
    graph->set_device_properties(properties);
  }
  const AttentionGraphWriter writer(*graph, pass);
  pass.is_backward() ? writer.backward() : writer.forward();

  check_frontend(graph->validate());
  check_frontend(graph->build_operation_graph(target.handle));
  check_frontend(graph->create_execution_plans({frontend::HeurMode_t::A}));
  graph->deselect_numeric_notes({frontend::NumericalNote_t::NONDETERMINISTIC});
  check_frontend(graph->check_support());
  check_frontend(graph->build_plans());
  graph_ = graph;
}

int64_t AttentionPlan::workspace_bytes() const { return graph_->get_workspace_size(); }

void AttentionPlan::execute(cudnnHandle_t handle, const Addresses& addresses,
                            void* workspace) const {
  std::unordered_map<int64_t, void*> by_id;
  for (int operand = 0; operand < std::ssize(addresses); ++operand) {
    if (addresses[operand] != nullptr) by_id[operand + 1] = const_cast<void*>(addresses[operand]);
  }
  check_frontend(graph_->execute(handle, by_id, workspace));
}

}  // namespace troupe::gpu

#else

namespace troupe::gpu {

bool AttentionPlan::is_available() { return false; }

AttentionPlan::AttentionPlan(const AttentionPass& /*pass*/, const CudnnTarget& /*target*/) {
  throw Error("this build has no cudnn-frontend");
}

int64_t AttentionPlan::workspace_bytes() const { return 0; }
void AttentionPlan::execute(cudnnHandle_t /*handle*/, const Addresses& /*addresses*/,
                            void* /*workspace*/) const {}

}  // namespace troupe::gpu

#endif
