#include "rpc/calls/gpu_loans.hpp"

#include "rpc/protocol/hold.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::rpc {

bool Lender::lend(Payload& payload, uint32_t position, const Tensor& x) try {
  constexpr int64_t smallest_loan = 1 << 20;  // Opening a handle has a fixed cost.
  if (x.device().is_cpu() || x.bytes() < smallest_loan || receiver_ == runtime_->mail.self()) {
    return false;
  }
  const int from = x.device().index;
  const GpuRoutes::State route =
      runtime_->gpu_routes.use({receiver_, from, destination(x.device(), devices_).index});
  if (route == GpuRoutes::State::tried) return false;

  const bool is_trial = route == GpuRoutes::State::untried;
  const Tensor lent = is_trial ? empty({1}, x.options()) : x;
  const auto [memory, handle] = backend(x.device()).export_tensor(lent);
  if (!memory.defined()) return false;
  memory_.push_back(memory);
  payload.loans.push_back(
      {position, lent.shape(), handle, is_trial ? std::optional(from) : std::nullopt});
  return !is_trial;
} catch (const OutOfMemory&) {
  return false;
}

Value::Reference Lender::finish() {
  const Id id = runtime_->mail.new_id();
  Value::Reference hold = Hold::first(*runtime_, runtime_->mail.self(), id);
  runtime_->objects.begin(id)->set(Box::of([this] { return std::move(memory_); }));
  return hold;
}

void collect_loans(Payload& payload, const Hold& hold) {
  const std::shared_ptr<Runtime> runtime = hold.runtime();
  const WorkerId lender = hold.token().owner;
  for (const Loan& loan : payload.loans) {
    Tensor& x = payload.tensors.at(loan.tensor);
    const Device device = payload.devices.at(loan.tensor);
    const Tensor copy = empty(loan.shape, {x.dtype(), device});
    const bool is_read = backend(device).import_tensor(copy, loan.handle);
    if (loan.trial_from) {
      if (is_read)
        runtime->mail.send(lender, GpuRoute{runtime->mail.self(), *loan.trial_from, device.index});
    } else if (is_read) {
      x = copy.requires_grad_(x.requires_grad());
    } else {
      throw NodeError(
          "the tensor {} can no longer be read from the GPU of {}, which may have ended",
          loan.shape, runtime->mail.worker(lender).name);
    }
  }
}

Device destination(Device device, const DeviceMap* map) {
  if (device.is_cuda() && map != nullptr && map->contains(device.index)) {
    device.index = map->at(device.index);
  }
  return device;
}

}  // namespace troupe::rpc
