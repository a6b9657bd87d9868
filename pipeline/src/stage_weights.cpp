#include "stage_weights.hpp"

#include <algorithm>

#include "troupe/tensor/indexing.hpp"

namespace troupe::pipeline {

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
      held.tensor.set_data(
          BuiltLayer(model, owner, job.seed).tensor(name).detach().to(job.devices[stage]));
    }
    for (const Tensor& handle : held.handles) {
      if (!handle.defined()) continue;
      handle.set_data(held.tensor);
      if (info.is_parameter) handle.requires_grad_(info.trained);
    }

    const auto group = std::ranges::find_if(job.groups, [&](const ParameterGroup& candidate) {
      return matches(candidate.pattern, info.owner.name);
    });
    if (info.trained) groups[group - job.groups.begin()].push_back(held.tensor);
    held_[index] = std::move(held);
  }
  for (size_t i = 0; i < groups.size(); ++i) {
    optimizer_.add_group(groups[i], job.groups[i].optimizer.make(), job.groups[i].optimizer.lr);
  }
}

void StageWeights::assign(int tensor, const Tensor& value) {
  held_.at(tensor).tensor.detach().copy_(value.detach());
}

Tensor StageWeights::fetch(int tensor) const {
  const Tensor value = held_.at(tensor).tensor.detach();
  return value.device().is_cpu() ? value.clone() : value.to_host(value.dtype());
}

void StageWeights::share_ties(const std::function<void(int, TiedTerm)>& send) const {
  for (const auto& [index, held] : held_) {
    const TensorInfo& info = job_->inventory[index];
    if (!info.trained || info.uses.size() == 1) continue;
    for (const int other : job_->stages_of(info)) {
      for (int use = 0; other != stage_ && use < std::ssize(held.handles); ++use) {
        if (held.handles[use].defined()) send(other, {index, use, held.handles[use].grad()});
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
  Tensors terms;
  for (const Tensor& handle : held.handles) {
    terms.push_back(handle.defined() ? handle.grad() : Tensor());
    if (handle.defined()) handle.set_grad({});
  }
  for (const TiedTerm& term : received) {
    if (term.tensor == index) terms.at(term.use) = term.gradient;
  }

  // A term that was sent or received may still be in another stage's hands.
  const bool shared = !std::ranges::all_of(held.handles, &Tensor::defined);
  Tensor total;
  for (const Tensor& term : terms) {
    if (!term.defined()) continue;
    const Tensor here = term.to(held.tensor.device());
    if (total.defined()) {
      total += here;
    } else {
      total = shared ? here.clone() : here;
    }
  }
  held.tensor.set_grad(total);
}

std::vector<SquaredNorm> StageWeights::measure(const std::vector<TiedTerm>& received) {
  std::vector<SquaredNorm> norms;
  Tensors squares;
  for (const auto& [index, held] : held_) {
    if (held.handles.size() > 1) sum_tie(index, held, received);
    const Tensor gradient = held.tensor.grad();
    if (gradient.defined() && job_->stage_of(job_->inventory[index].owner.layer) == stage_) {
      norms.push_back({index});
      squares.push_back(optim::sum_of_squares(gradient));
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
