#include "model/held_weights.hpp"

#include <map>
#include <string>

#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/elementwise.hpp"
#include "troupe/tensor/quantize.hpp"
#include "troupe/tensor/reductions.hpp"

namespace troupe::pipeline {
namespace {

/// The tensors that a layer uses, under its own names for them.
std::map<std::string, const TensorInfo*> tensors_of_layer(const Inventory& inventory, int layer) {
  std::map<std::string, const TensorInfo*> tensors;
  for (const TensorInfo& info : inventory) {
    for (const TensorInfo::Use& use : info.uses) {
      if (use.layer == layer) tensors[use.name] = &info;
    }
  }
  return tensors;
}

/// Replaces the values of a parameter that the pipe freezes, whether or not its layer does.
void set_frozen(const Tensor& parameter, const Tensor& value) {
  parameter.requires_grad_(false).set_data(value);
}

}  // namespace

Tensor room_for(const TensorInfo& info, const Tensor& rows, Device device) {
  if (is_quantized(info.held)) {
    return empty({info.shape[0], info.shape[1] / quantization_block}, {info.held, device});
  }
  const bool is_exact =
      rows.dtype() == info.held || (rows.shape() == info.shape && equal(rows.to(info.held), rows));
  return frozen_copy(zeros({}, device).expand(info.shape), is_exact ? info.held : info.dtype);
}

void set_rows(const TensorInfo& info, const Tensor& held, const Tensor& rows,
              int64_t first_row) try {
  const Tensor place =
      held.rank() == 0 ? held.detach() : held.detach().narrow(0, first_row, rows.size(0));
  place.copy_(is_quantized(held.dtype()) ? quantize(rows, held.dtype()) : rows.detach());
} catch (const InputError& error) {
  throw InputError("the tensor '{}': {}", info.owner.name, error.what());
}

BuiltLayer build_held(const Model& model, int index, const Inventory& inventory, uint64_t seed,
                      Device device) {
  const auto tensors = tensors_of_layer(inventory, index);
  const auto is_given = [&](const std::string& name) { return tensors.at(name)->given; };
  BuiltLayer layer(model, index, seed, is_given, device);
  for (const auto& [name, info] : tensors) {
    if (!info->is_narrowed()) continue;
    const Tensor& weight = layer.tensor(name);
    // Only blocks narrow a weight that is not given.
    set_frozen(weight,
               info->given ? zeros({}, device).expand(info->shape) : quantize(weight, info->held));
  }
  return layer;
}

BuiltLayer build_for_timing(const Model& model, int index, const Inventory& inventory) {
  const auto tensors = tensors_of_layer(inventory, index);
  const auto is_narrowed = [&](const std::string& name) { return tensors.at(name)->is_narrowed(); };
  BuiltLayer layer(model, index, 0, is_narrowed);
  for (const auto& [name, info] : tensors) {
    if (!info->is_narrowed()) continue;
    const int64_t columns = info->shape.back();
    const Tensor row = frozen_copy(sin(arange(columns)).unsqueeze(0) / columns, info->held);
    const Tensor rows = row.expand({info->shape[0], -1});
    set_frozen(layer.tensor(name),
               is_quantized(info->held) ? rows.clone() : frozen_copy(rows, info->held));
  }
  return layer;
}

}  // namespace troupe::pipeline
