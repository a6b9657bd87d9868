#include "troupe/tensor/module.hpp"

#include <algorithm>

#include "core/guards.hpp"
#include "core/history.hpp"
#include "core/layout.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/random.hpp"
#include "troupe/tensor/reductions.hpp"

namespace troupe::nn {
namespace {

thread_local bool skipping_init = false;
thread_local Observations* observations = nullptr;

std::string joined(std::string_view prefix, const std::string& name) {
  return prefix.empty() ? name : fmt::format("{}.{}", prefix, name);
}

/// Throws if two tied tensors have different values in `weights`, since only one value could be
/// loaded.
void refuse_untied(const std::vector<NamedTensor>& tensors, const Weights& weights) {
  std::map<const autograd::History*, std::string> first_names;
  for (const auto& [name, tensor, init] : tensors) {
    const auto [first, is_new] = first_names.try_emplace(&tensor.history(), name);
    const auto values = [&](const std::string& key) {
      return weights.at(key).read().to(tensor.options());
    };
    if (is_new || equal(values(name), values(first->second))) continue;
    throw InputError("'{}' differs from '{}' in the weights, but they are tied in the model", name,
                     first->second);
  }
}

}  // namespace

Init init::constant(double value) {
  return [value](const Tensor& x) { x.copy_(value); };
}

Init init::uniform(double low, double high) {
  return [low, high](const Tensor& x) { uniform_(x, low, high); };
}

Init init::normal(double deviation) {
  return [deviation](const Tensor& x) { normal_(x, 0, deviation); };
}

SkipInit::SkipInit() : outer_(std::exchange(skipping_init, true)) {}
SkipInit::~SkipInit() { skipping_init = outer_; }

void NamedTensor::initialize(uint64_t seed) const {
  if (!is_parameter()) return;
  const UseRandomKey key(random_key(seed, name));
  init(tensor.detach());
}

Tensors parameters_of(const std::vector<NamedTensor>& tensors) {
  Tensors parameters;
  for (const NamedTensor& named : tensors) {
    if (named.is_parameter()) parameters.push_back(named.tensor);
  }
  return parameters;
}

Weights weights_of(const std::vector<NamedTensor>& tensors) {
  Weights weights;
  for (const auto& [name, tensor, init] : tensors) {
    weights[name] = {tensor.shape(), tensor.dtype(),
                     [copy = tensor.detach().clone()] { return copy.clone(); }};
  }
  return weights;
}

void load_into(const std::vector<NamedTensor>& tensors, const Weights& weights) {
  for (const NamedTensor& named : tensors) find_weight(weights, named.name, named.tensor.shape());
  refuse_untied(tensors, weights);
  const NoGrad no_grad;
  for (const NamedTensor& named : tensors) named.tensor.copy_(weights.at(named.name).read());
}

void tie(const Tensor& leader, const Tensor& follower) {
  if (leader.shape() != follower.shape()) {
    throw ShapeError("tie: {} and {} differ", leader.shape(), follower.shape());
  }
  int64_t& matrices = leader.history().muon_matrices;
  matrices = std::min(matrices, follower.history().muon_matrices);
  follower.follow(leader);
}

Observations::Scope::Scope(Observations& into) : outer_(std::exchange(observations, &into)) {}
Observations::Scope::~Scope() { observations = outer_; }

void Observations::apply() {
  const NoGrad no_grad;
  for (const auto& [module, reports] : std::exchange(by_module_, {})) {
    if (!reports.empty()) module->update_buffers(reports);
  }
}

void Observations::add_copies(const Observations& other) {
  for (const auto& [module, reports] : other.by_module_) {
    for (const Tensor& report : reports) by_module_[module].push_back(report.clone());
  }
}

void Module::observe(const Tensor& report) {
  Observations at_once;
  (observations == nullptr ? at_once : *observations).of(*this).push_back(report.detach());
  at_once.apply();
}

std::vector<NamedTensor> Module::named_tensors(std::string_view prefix) const {
  note_read();
  std::vector<NamedTensor> all = tensors_;
  for (NamedTensor& own : all) own.name = joined(prefix, own.name);
  for (const auto& [name, child] : children_) {
    std::ranges::move(child->named_tensors(joined(prefix, name)), std::back_inserter(all));
  }
  return all;
}

std::vector<Module*> Module::modules() {
  note_read();
  std::vector<Module*> all{this};
  for (const auto& [name, child] : children_) {
    std::ranges::copy(child->modules(), std::back_inserter(all));
  }
  return all;
}

void Module::note_read() const {
  if (Guards* guards = Guards::current()) guards->note_identity(identity_);
}

bool& Module::mode() const {
  note_read();
  if (Guards* guards = Guards::current()) guards->note_switch(training_);
  return *training_;
}

void Module::train(bool training) {
  mode() = training;
  for (const auto& [name, child] : children_) child->train(training);
}

// NOLINTNEXTLINE(readability-make-member-function-const): it writes through the handles.
void Module::freeze(bool frozen) {
  for (const Tensor& parameter : parameters()) parameter.requires_grad_(!frozen);
}

// NOLINTBEGIN(readability-make-member-function-const): they write through the handles.
void Module::to(TensorOptions options) { convert(options.dtype, options.device); }
void Module::to(Device device) { convert(std::nullopt, device); }
void Module::to(DType dtype) { convert(dtype, std::nullopt); }
// NOLINTEND(readability-make-member-function-const)

void Module::convert(std::optional<DType> dtype, std::optional<Device> device) const {
  if (dtype && !is_floating(*dtype)) throw TypeError("to: {} is not floating point", *dtype);
  for (const NamedTensor& named : named_tensors()) {
    const Tensor x = named.tensor.leader();
    const DType type = is_floating(x.dtype()) ? dtype.value_or(x.dtype()) : x.dtype();
    const TensorOptions options{type, device.value_or(x.device())};
    if (options.dtype == x.dtype() && options.device == x.device()) continue;
    const Tensor gradient = x.grad();
    x.set_data(x.detach().to(options));
    if (gradient.defined()) x.set_grad(gradient.to(options));
  }
}

Tensor Module::add_parameter(std::string name, const Shape& shape, Init init) {
  claim_name(name);
  if (!init) throw Error("add_parameter: '{}' has no initializer", name);
  const Tensor parameter = empty_weight(shape, {});
  if (!skipping_init) init(parameter);
  tensors_.push_back({std::move(name), parameter.requires_grad_(), std::move(init)});
  return parameter;
}

Tensor Module::add_buffer(std::string name, Tensor value) {
  claim_name(name);
  tensors_.push_back({std::move(name), value, nullptr});
  return value;
}

void Module::adopt(std::string name, std::unique_ptr<Module> child) {
  claim_name(name);
  children_.emplace_back(std::move(name), std::move(child));
}

void Module::claim_name(const std::string& name) {
  if (name.empty()) throw Error("a module's member needs a name");
  if (std::ranges::any_of(tensors_, [&](const auto& own) { return own.name == name; }) ||
      std::ranges::any_of(children_, [&](const auto& child) { return child.first == name; })) {
    throw Error("a module has two members called '{}'", name);
  }
  identity_.reset();
}

}  // namespace troupe::nn
