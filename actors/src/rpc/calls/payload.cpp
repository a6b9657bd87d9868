#include "rpc/calls/payload.hpp"

#include <algorithm>

#include "rpc/protocol/hold.hpp"
#include "rpc/state/context_state.hpp"
#include "troupe/tensor/copy_wait.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/snapshot_scope.hpp"

namespace troupe::rpc {
namespace {

/// `x` without history, and marked as requiring a gradient if `model` does.
Tensor marked_like(const Tensor& model, const Tensor& x) {
  return x.detach().requires_grad_(model.requires_grad());
}

bool is_leaf(const Tensor& x) {
  return dynamic_cast<autograd::Accumulator*>(autograd::gradient_edge(x).node.get()) != nullptr;
}

/// `x` with a history that says why no backward pass can go on.
Tensor severed(const Tensor& x) {
  const GradMode recording(true);
  return autograd::record(
      "severed", {x}, x, [](const Tensor&, autograd::Needs) -> autograd::Gradients {
        throw Error(
            "backward: a tensor came from another worker outside any context, so its history "
            "stayed there; "
            "make the call within an rpc::ContextScope, or detach() the tensor");
      });
}

/// Those that the body refers to.
size_t attached_references(const Payload& payload) {
  return payload.references.size() - (payload.loans.empty() ? 0 : 1);
}

}  // namespace

Packed pack(Parcel parcel, std::shared_ptr<ContextState> context, Copying copying,
            std::optional<Lender> lender) {
  Packed packed{.payload = {.body = std::move(parcel.body), .tensors = std::move(parcel.tensors)},
                .context = std::move(context)};
  Payload& payload = packed.payload;
  Tensors snapshots(payload.tensors.size());
  if (copying == Copying::result) {
    std::ranges::transform(payload.tensors, snapshots.begin(), Snapshots::of);
  }
  if (packed.context && autograd::is_recorded(payload.tensors)) {
    packed.send = std::make_shared<Send>(payload.tensors);
    payload.tensors = packed.send->take_values();
  } else {
    for (uint32_t i = 0; i < payload.tensors.size(); ++i) {
      Tensor& x = payload.tensors[i];
      if (!x.requires_grad() || is_leaf(x)) continue;
      if (grad_enabled()) {
        payload.severed.push_back(i);
      } else {
        x = x.detach();
      }
    }
  }

  const bool has_devices = !std::ranges::all_of(payload.tensors, &Device::is_cpu, &Tensor::device);
  for (uint32_t i = 0; i < payload.tensors.size(); ++i) {
    Tensor& x = payload.tensors[i];
    if (has_devices) payload.devices.push_back(x.device());
    const Tensor snapshot = std::move(snapshots[i]);
    if (lender && !snapshot.defined() && lender->lend(payload, i, x)) {
      x = marked_like(x, empty({0}, x.dtype()));
      continue;
    }
    x = marked_like(x, snapshot.defined() ? snapshot : x.to_host(x.dtype()));
    if (copying != Copying::none && !snapshot.defined() && x.storage().use_count() > 1) {
      x = marked_like(x, x.detach().clone().to_host(x.dtype()));
    }
  }

  for (const std::any& attachment : parcel.attachments) {
    packed.references.push_back(std::any_cast<const Value::Reference&>(attachment));
  }
  if (!payload.loans.empty()) packed.references.push_back(lender->finish());
  return packed;
}

Payload address(Runtime& runtime, Packed& packed, WorkerId receiver, const DeviceMap* devices) {
  Payload payload = std::move(packed.payload);
  for (const Value::Reference& reference : packed.references)
    payload.references.push_back(reference->pass_on());
  for (Device& device : payload.devices) device = destination(device, devices);
  if (packed.send) {
    payload.send = runtime.mail.new_id();
    packed.context->add({receiver, payload.send, packed.send});
  }
  return payload;
}

DeviceMap inverse(const DeviceMap* map) {
  DeviceMap back;
  if (map == nullptr) return back;
  for (const auto& [ours, theirs] : *map) back.emplace(theirs, ours);
  return back;
}

void announce_references(Runtime& runtime, const std::vector<Token>& references,
                         WorkerId receiver) {
  for (const Token& token : references) Hold::announce(runtime, token, receiver);
}

std::vector<Value::Reference> adopt(Runtime& runtime, const Payload& payload) {
  std::vector<Value::Reference> references;
  references.reserve(payload.references.size());
  for (const Token& token : payload.references) references.push_back(Hold::adopt(runtime, token));
  return references;
}

Parcel unpack(Payload payload, const std::vector<Value::Reference>& references,
              const std::shared_ptr<ContextState>& context) {
  if (!payload.loans.empty()) collect_loans(payload, *references.back());
  Tensors& tensors = payload.tensors;
  for (size_t i = 0; i < payload.devices.size(); ++i) {
    tensors[i] = marked_like(tensors[i], tensors[i].detach().to(payload.devices[i]));
  }
  // The code that receives the tensors may run on any stream.
  for (const Device device : payload.devices) current_stream(device)->synchronize();

  for (const uint32_t i : payload.severed) tensors.at(i) = severed(tensors.at(i));
  if (context && payload.send != 0) {
    const GradMode recording(true);
    const auto recv = std::make_shared<Recv>(tensors, context->guard());
    tensors = recv->take_values();
    context->add({maker_of(payload.send), payload.send, recv});
  }
  return {std::move(payload.body), std::move(tensors),
          std::vector<std::any>(
              references.begin(),
              references.begin() + static_cast<ptrdiff_t>(attached_references(payload)))};
}

Parcel outline(const Payload& payload) {
  if (!std::ranges::all_of(payload.tensors, &Tensor::defined) ||
      (!payload.loans.empty() && payload.references.empty()) ||
      (!payload.devices.empty() && payload.devices.size() != payload.tensors.size())) {
    throw Error("the message's tensors do not match their description");
  }
  return {payload.body, payload.tensors,
          std::vector<std::any>(attached_references(payload), Value::Reference())};
}

}  // namespace troupe::rpc
