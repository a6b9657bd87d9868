// The graphs that cudnn-frontend writes for attention, interpreted an operation at a time. Nothing
// here knows what such a graph should compute, so a wrong mask or stride gives wrong numbers. Where
// lengths leave a result unspecified, it is NaN.

#include <array>
#include <cmath>

#include "cudnn_descriptor.hpp"
#include "numbers.hpp"
#include "settings.hpp"

namespace troupe::emulator {
namespace {

using Position = std::array<int64_t, 4>;

/// Calls `visit` for each position, in row-major order.
void each_position(const std::vector<int64_t>& sizes, const auto& visit) {
  for (int64_t plane = 0; plane < sizes[0] * sizes[1]; ++plane) {
    for (int64_t row = 0; row < sizes[2]; ++row) {
      for (int64_t column = 0; column < sizes[3]; ++column) {
        visit(Position{plane / sizes[1], plane % sizes[1], row, column});
      }
    }
  }
}

struct Values {
  explicit Values(std::vector<int64_t> shape)
      : sizes(std::move(shape)), numbers(sizes[0] * sizes[1] * sizes[2] * sizes[3]) {}

  /// For a position of a tensor with `heads` heads. Sizes of 1 broadcast, and groups of heads
  /// share.
  int64_t index(const Position& p, int64_t heads) const {
    const auto along = [&](int d) { return sizes[d] == 1 ? 0 : p[d]; };
    const int64_t head = heads == sizes[1] ? p[1] : p[1] * sizes[1] / heads;
    return ((along(0) * sizes[1] + head) * sizes[2] + along(2)) * sizes[3] + along(3);
  }

  std::vector<int64_t> sizes;
  std::vector<double> numbers;
};

struct OperationNames {
  AttributeName result;
  std::vector<AttributeName> inputs;
};

const OperationNames& names_of(const BackendDescriptor& operation) {
  static const auto* const names = new std::map<cudnnBackendDescriptorType_t, OperationNames>{
      {CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
       {CUDNN_ATTR_OPERATION_POINTWISE_YDESC,
        {CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
         CUDNN_ATTR_OPERATION_POINTWISE_TDESC}}},
      {CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
       {CUDNN_ATTR_OPERATION_MATMUL_CDESC,
        {CUDNN_ATTR_OPERATION_MATMUL_ADESC, CUDNN_ATTR_OPERATION_MATMUL_BDESC,
         CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
         CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC,
         CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC}}},
      {CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
       {CUDNN_ATTR_OPERATION_REDUCTION_YDESC, {CUDNN_ATTR_OPERATION_REDUCTION_XDESC}}},
      {CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR,
       {CUDNN_ATTR_OPERATION_RESHAPE_YDESC, {CUDNN_ATTR_OPERATION_RESHAPE_XDESC}}}};
  return names->at(operation.type);
}

double apply_pointwise(int64_t mode, double x, double b, double t) {
  // clang-format off
  switch (mode) {
    case CUDNN_POINTWISE_ADD:           return x + b;
    case CUDNN_POINTWISE_SUB:           return x - b;
    case CUDNN_POINTWISE_MUL:           return x * b;
    case CUDNN_POINTWISE_DIV:           return x / b;
    case CUDNN_POINTWISE_EXP:           return std::exp(x);
    case CUDNN_POINTWISE_LOG:           return std::log(x);
    case CUDNN_POINTWISE_CMP_GE:        return x >= b ? 1 : 0;
    case CUDNN_POINTWISE_CMP_GT:        return x > b ? 1 : 0;
    case CUDNN_POINTWISE_CMP_LT:        return x < b ? 1 : 0;
    case CUDNN_POINTWISE_LOGICAL_AND:   return x != 0 && b != 0 ? 1 : 0;
    case CUDNN_POINTWISE_BINARY_SELECT: return t != 0 ? x : b;
    case CUDNN_POINTWISE_IDENTITY:      return x;
    default:                            return NAN;
  }
  // clang-format on
}

/// Null for an input that is left out.
using Inputs = std::vector<const Values*>;

void pointwise(const BackendDescriptor& settings, const Inputs& inputs, Values& out) {
  const int64_t mode = settings.number(CUDNN_ATTR_POINTWISE_MODE);
  const bool is_index = mode == CUDNN_POINTWISE_GEN_INDEX;
  const int64_t axis = is_index ? settings.number(CUDNN_ATTR_POINTWISE_AXIS) : 0;
  const int64_t error = axis == 2 && attention_fault() == AttentionFault::mask ? 1 : 0;
  each_position(out.sizes, [&](const Position& p) {
    const auto input = [&](int i) {
      return inputs[i] != nullptr ? inputs[i]->numbers[inputs[i]->index(p, out.sizes[1])] : 0;
    };
    out.numbers[out.index(p, out.sizes[1])] =
        is_index ? static_cast<double>(p[axis] + error)
                 : apply_pointwise(mode, input(0), input(1), input(2));
  });
}

void matmul(const Inputs& inputs, Values& out) {
  const Values& a = *inputs[0];
  const Values& b = *inputs[1];
  const int64_t heads = out.sizes[1];
  each_position(out.sizes, [&](const Position& p) {
    const auto limit = [&](int i, int64_t size) {
      return inputs[i] != nullptr ? static_cast<int64_t>(inputs[i]->numbers[p[0]]) : size;
    };
    const double* row = &a.numbers[a.index({p[0], p[1], p[2], 0}, heads)];
    const double* column = &b.numbers[b.index({p[0], p[1], 0, p[3]}, heads)];
    double sum = 0;
    for (int64_t k = 0, depth = limit(4, a.sizes[3]); k < depth; ++k)
      sum += row[k] * column[k * b.sizes[3]];
    const bool is_specified = p[2] < limit(2, out.sizes[2]) && p[3] < limit(3, out.sizes[3]);
    out.numbers[out.index(p, heads)] = is_specified ? sum : NAN;
  });
}

void reduction(const BackendDescriptor& settings, const Values& x, Values& out) {
  const bool is_sum = settings.number(CUDNN_ATTR_REDUCTION_OPERATOR) == CUDNN_REDUCE_TENSOR_ADD;
  std::ranges::fill(out.numbers, is_sum ? 0 : -INFINITY);
  each_position(x.sizes, [&](const Position& p) {
    double& result = out.numbers[out.index(p, x.sizes[1])];
    const double term = x.numbers[x.index(p, x.sizes[1])];
    result = is_sum ? result + term : std::max(result, term);
  });
}

// These graphs reshape only to transpose.
void transpose(const Values& x, Values& out) {
  each_position(out.sizes, [&](const Position& p) {
    out.numbers[out.index(p, out.sizes[1])] =
        x.numbers[x.index({p[0], p[1], p[3], p[2]}, x.sizes[1])];
  });
}

class FusedGraph {
 public:
  FusedGraph(const BackendDescriptor& graph, const Binder& address_of)
      : operations_(graph.parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS)) {
    for (const auto& operation : operations_) {
      const CudnnTensor result(operation->part(names_of(*operation).result));
      makers_[result.id] = operation.get();
      if (!result.is_virtual) results_.emplace_back(result, address_of(result, true));
    }
    for (const auto& operation : operations_) {
      for (const AttributeName name : names_of(*operation).inputs) {
        if (!operation->parts.contains(name)) continue;
        const CudnnTensor input(operation->part(name));
        if (makers_.contains(input.id)) continue;
        const void* data = address_of(input, false);
        input.is_by_value ? load(input, data) : void(addresses_[input.id] = data);
      }
    }
  }

  void run() {
    for (const auto& [tensor, data] : results_) {
      const Values& values = values_of(tensor);
      each_position(tensor.sizes, [&, &tensor = tensor, data = data](const Position& p) {
        write_number(data, tensor.number_type(), tensor.place(p[0], p[1], p[2], p[3]),
                     values.numbers[values.index(p, tensor.sizes[1])]);
      });
    }
  }

 private:
  void load(const CudnnTensor& tensor, const void* data) {
    Values& values = known_.insert_or_assign(tensor.id, Values(tensor.sizes)).first->second;
    each_position(tensor.sizes, [&](const Position& p) {
      values.numbers[values.index(p, tensor.sizes[1])] =
          read_number(data, tensor.number_type(), tensor.place(p[0], p[1], p[2], p[3]));
    });
  }

  const Values& values_of(const CudnnTensor& tensor) {
    if (!known_.contains(tensor.id)) {
      makers_.contains(tensor.id) ? compute(tensor) : load(tensor, addresses_.at(tensor.id));
    }
    return known_.at(tensor.id);
  }

  void compute(const CudnnTensor& tensor) {
    const BackendDescriptor& operation = *makers_.at(tensor.id);
    Inputs inputs;
    for (const AttributeName name : names_of(operation).inputs) {
      inputs.push_back(
          operation.parts.contains(name) ? &values_of(CudnnTensor(operation.part(name))) : nullptr);
    }
    Values& out = known_.emplace(tensor.id, Values(tensor.sizes)).first->second;
    if (operation.type == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR) {
      pointwise(operation.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR), inputs, out);
    } else if (operation.type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR) {
      reduction(operation.part(CUDNN_ATTR_OPERATION_REDUCTION_DESC), *inputs[0], out);
    } else {
      inputs.size() == 1 ? transpose(*inputs[0], out) : matmul(inputs, out);
    }
    if (tensor.type != CUDNN_DATA_BFLOAT16) return;
    for (double& number : out.numbers) number = static_cast<float>(__nv_bfloat16(number));
  }

  std::vector<std::shared_ptr<const BackendDescriptor>> operations_;
  std::map<int64_t, const BackendDescriptor*> makers_;  // All three are by a tensor's id.
  std::map<int64_t, const void*> addresses_;
  std::map<int64_t, Values> known_;
  std::vector<std::pair<CudnnTensor, void*>> results_;
};

}  // namespace

// Only a backward pass transposes. Like the real one, it then needs room for every score.
CudnnWork fused_work(const BackendDescriptor& graph) {
  int64_t room = workspace_bytes;
  for (const auto& operation : graph.parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS)) {
    const CudnnTensor result(operation->part(names_of(*operation).result));
    if (operation->type == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR) {
      room =
          std::max(room, 2 * result.sizes[0] * result.sizes[1] * result.sizes[2] * result.sizes[3]);
    }
  }
  return {"fused attention", room, [graph](const Binder& address_of) {
            return [bound = FusedGraph(graph, address_of)] { FusedGraph(bound).run(); };
          }};
}

}  // namespace troupe::emulator
