#include "partition/stage_weights.hpp"

#include <algorithm>

#include "model/held_weights.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/indexing.hpp"
#include "troupe/tensor/quantize.hpp"
#include "troupe/tensor/row_gradient.hpp"

namespace troupe::pipeline {
namespace {

TiedTerm term_of(int tensor, int use, const Tensor& handle) {
  if (const auto kept = row_gradient(handle)) return {tensor, use, kept->values, kept->rows};
  return {tensor, use, handle.grad()};
}

/// Adds the terms in order, as gradients of `weight`. Unless `shared`, it may overwrite them.
Tensor sum_terms(std::vector<TiedTerm> terms, const Tensor& weight, bool shared) {
  std::erase_if(terms, [](const TiedTerm& term) { return !term.gradient.defined(); });
  // The first two commute, so an embedding's rows can go into the head's matrix.
  if (terms.size() > 1 && terms[0].rows.defined()) std::swap(terms[0], terms[1]);
  Tensor total;
  for (const TiedTerm& term : terms) {
    const Tensor here = term.gradient.to(weight.device());
    const RowGradient rows{term.rows, here};
    if (!total.defined() && term.rows.defined()) {
      total = rows.whole(weight);
    } else if (!total.defined()) {
      total = shared ? here.clone() : here;
    } else if (term.rows.defined()) {
      rows.add_to(total);
    } else {
      total += here;
    }
  }
  return total;
}

}  // namespace

Tensor host_copy(const Tensor& x, std::optional<DType> dtype) {
  if (is_quantized(x.dtype())) return dequantize(x).to_host(DType::f32);
  const DType type = dtype.value_or(x.dtype());
  return x.device().is_cpu() ? empty(x.shape(), type).copy_(x.detach()) : x.to_host(type);
}

StageWeights::StageWeights(const Job& job, const Model& model, int stage,
                           const std::map<int, const BuiltLayer*>& layers)
    : job_(&job), stage_(stage) {
  std::vector<Tensors> groups(job.groups.size());
  for (int index = 0; index < std::ssize(job.inventory); ++index) {
    const TensorInfo& info = job.inventory[index];
    Held held;
    for (const auto& [layer, name] : info.uses) {
      const Tensor handle = layers.contains(layer) ? layers.at(layer)->tensor(name) : Tensor();
      held.handles.push_back(handle);
      if (!held.tensor.defined()) held.tensor = handle;
    }
    if (!held.tensor.defined()) continue;

    // A follower starts with its leader's values, even if the leader's layer is on another stage.
    const auto& [owner, name] = info.owner;
    if (layers.contains(owner)) {
      held.tensor.set_data(layers.at(owner)->tensor(name));
    } else if (!info.given) {
      const BuiltLayer leader = build_held(model, owner, job.inventory, job.seed);
      held.tensor.set_data(leader.tensor(name).detach().to(job.mesh.devices[stage]));
    }
    for (const Tensor& handle : held.handles) {
      if (!handle.defined()) continue;
      handle.set_data(held.tensor);
      if (info.is_parameter) handle.requires_grad_(info.trained);
      if (info.trained && !job.graphs && !job.mesh.uses_gpus()) keep_row_gradient(handle);
    }

    held.group = job.group_of(info);
    held.member = groups[held.group].size();
    if (info.trained) {
      // The stages that share a tie must choose one rule, though each sees only its own layers.
      optim::set_muon_matrices(held.tensor, info.muon_matrices);
      groups[held.group].push_back(held.tensor);
    }
    held_[index] = std::move(held);
  }
  for (size_t i = 0; i < groups.size(); ++i) {
    optimizer_.add_group(groups[i], job.groups[i].optimizer.make(), job.groups[i].optimizer.lr);
  }
}

bool StageWeights::owns(int tensor) const {
  return job_->stage_of(job_->inventory[tensor].owner.layer) == stage_;
}

optim::State& StageWeights::state_of(const Held& held) {
  return optimizer_.groups()[held.group].states[held.member];
}

void StageWeights::assign(int tensor, const Tensor& value, const std::string& slot,
                          std::optional<int64_t> updates, int64_t first_row) {
  const Held& held = held_.at(tensor);
  const TensorInfo& info = job_->inventory[tensor];
  if (info.is_narrowed() && first_row == 0) {
    const Tensor room = room_for(info, value, held.tensor.device());
    for (const Tensor& handle : held.handles) {
      if (handle.defined()) handle.set_data(room);
    }
  }
  if (slot.empty()) set_rows(info, held.tensor, value, first_row);
  if (!info.trained) return;
  if (!slot.empty()) {
    state_of(held).tensors[slot] =
        empty(value.shape(), {value.dtype(), held.tensor.device()}).copy_(value);
  } else if (updates) {
    state_of(held).steps = *updates;
  }
}

Tensor StageWeights::fetch(int tensor) const {
  return host_copy(held_.at(tensor).tensor, job_->inventory[tensor].dtype);
}

std::vector<int> StageWeights::tensors() const {
  std::vector<int> indices;
  indices.reserve(held_.size());
  for (const auto& [index, held] : held_) indices.push_back(index);
  return indices;
}

TensorValues StageWeights::values(int tensor) {
  const Held& held = held_.at(tensor);
  const optim::State state = job_->inventory[tensor].trained ? state_of(held) : optim::State();
  TensorValues values{state.steps, {{"", held.tensor.detach()}}};
  for (const auto& [slot, x] : state.tensors) {
    if (slot.empty()) throw Error("the optimizer keeps a tensor without a name");
    values.slots[slot] = x.detach();
  }
  return values;
}

bool StageWeights::adopt(int tensor, const TensorValues& values) {
  const Held& held = held_.at(tensor);
  const TensorInfo& info = job_->inventory[tensor];
  const Device device = held.tensor.device();
  Tensors handles = held.handles;
  std::erase_if(handles, [](const Tensor& handle) { return !handle.defined(); });
  // A layer may keep a view of its weight, which would not follow the weight to other memory.
  const bool has_views = held.tensor.storage().use_count() > std::ssize(handles);
  const bool takes_memory = device.is_cpu() && (info.is_narrowed() || !has_views);
  if (takes_memory || info.is_narrowed()) {
    const Tensor value = values.slots.at("").to(device);
    for (const Tensor& handle : handles) handle.set_data(value);
  } else {
    held.tensor.detach().copy_(values.slots.at(""));
  }
  if (!info.trained) return takes_memory;

  optim::State& state = state_of(held) = {values.updates};
  for (const auto& [slot, x] : values.slots) {
    if (!slot.empty()) state.tensors[slot] = x.to(device);
  }
  return device.is_cpu();
}

std::pair<std::vector<StateItem>, Tensors> StageWeights::state() {
  std::vector<StateItem> items;
  Tensors tensors;
  for (const auto& [index, held] : held_) {
    if (!owns(index)) continue;
    const TensorInfo& info = job_->inventory[index];
    const auto [updates, slots] = values(index);
    for (const auto& [slot, x] : slots) {
      items.push_back(slot.empty() ? StateItem{info.owner.name, "", info.dtype, info.shape, updates}
                                   : StateItem{info.owner.name, slot, x.dtype(), x.shape()});
      tensors.push_back(x);
    }
  }
  return {items, tensors};
}

std::map<int, Tensors> StageWeights::trained_by_layer() const {
  std::map<int, Tensors> layers;
  for (const auto& [index, held] : held_) {
    const TensorInfo& info = job_->inventory[index];
    if (info.trained) layers[info.uses.size() > 1 ? -1 : info.owner.layer].push_back(held.tensor);
  }
  return layers;
}

Tensors StageWeights::parameters() const {
  Tensors parameters;
  for (const auto& [index, held] : held_) {
    if (job_->inventory[index].is_parameter) parameters.push_back(held.tensor);
  }
  return parameters;
}

void StageWeights::share_ties(const std::function<void(int, TiedTerm)>& send) const {
  for (const auto& [index, held] : held_) {
    const TensorInfo& info = job_->inventory[index];
    if (!info.trained || info.uses.size() == 1) continue;
    for (const int other : job_->stages_of(info)) {
      for (int use = 0; other != stage_ && use < std::ssize(held.handles); ++use) {
        if (held.handles[use].defined()) send(other, term_of(index, use, held.handles[use]));
      }
    }
  }
}

size_t StageWeights::terms_due(const Job& job, int stage) {
  size_t due = 0;
  for (const TensorInfo& info : job.inventory) {
    const auto own = std::ranges::count_if(
        info.uses, [&](const TensorInfo::Use& use) { return job.stage_of(use.layer) == stage; });
    if (info.trained && own > 0) due += info.uses.size() - own;
  }
  return due;
}

void StageWeights::sum_tie(int index, const Held& held, const std::vector<TiedTerm>& received) {
  std::vector<TiedTerm> terms(held.handles.size());
  for (int use = 0; use < std::ssize(terms); ++use) {
    const Tensor& handle = held.handles[use];
    if (!handle.defined()) continue;
    terms[use] = term_of(index, use, handle);
    handle.set_grad({});
  }
  for (const TiedTerm& term : received) {
    if (term.tensor == index) terms.at(term.use) = term;
  }

  // A term that was sent or received may still be in another stage's hands.
  const bool shared = !std::ranges::all_of(held.handles, &Tensor::defined);
  held.tensor.set_grad(sum_terms(std::move(terms), held.tensor, shared));
}

void StageWeights::sum_ties(const std::vector<TiedTerm>& received) {
  for (const auto& [index, held] : held_) {
    if (held.handles.size() > 1) sum_tie(index, held, received);
  }
}

std::vector<SquaredNorm> StageWeights::norms() const {
  std::vector<SquaredNorm> norms;
  Tensors squares;
  for (const auto& [index, held] : held_) {
    if (!owns(index)) continue;
    if (const Tensor square = squared_gradient_norm(held.tensor); square.defined()) {
      norms.push_back({index});
      squares.push_back(square);
    }
  }
  if (norms.empty()) return norms;
  // Read all at once, since each read waits for the device.
  for (size_t i = 0; const double value : stack(squares).to_vector<double>())
    norms[i++].value = value;
  return norms;
}

void StageWeights::update(double grad_scale, const std::vector<double>& rates) {
  for (size_t i = 0; optim::Optimizer::Group & group : optimizer_.groups())
    group.lr = rates.at(i++);
  optimizer_.step(grad_scale);
}

void StageWeights::drop_gradients() {
  for (const auto& [index, held] : held_) {
    for (const Tensor& handle : held.handles) {
      if (handle.defined()) handle.set_grad({});
    }
  }
}

}  // namespace troupe::pipeline
