#include "troupe/tensor/copy_wait.hpp"

#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/device_queue.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;

Tensors copies_on(Device device, const Tensors& tensors) {
  Tensors copies;
  for (const Tensor& x : tensors) {
    copies.push_back(x.defined() ? empty(x.shape(), {x.dtype(), device}).copy_(x.detach()) : x);
  }
  return copies;
}

}  // namespace

// Backward runs each node on the stream that recorded it, so the gradients are copied on
// `previous`.
Tensors copy(const StreamPtr& previous, const StreamPtr& next, const Tensors& tensors) {
  const UseStream destination(next);  // Has an effect only if `next` is on another device.
  const UseStream source(previous);
  return autograd::record("copy", tensors, copies_on(next->device(), tensors),
                          [device = previous->device()](const Tensors& grads, Needs) {
                            const Tensors copies = copies_on(device, grads);
                            return Gradients(copies.begin(), copies.end());
                          });
}

// Backward orders two streams wherever a gradient passes between their nodes, as it does here.
Tensors wait(const StreamPtr& previous, const StreamPtr& next, const Tensors& tensors) {
  wait_stream(next, previous);
  const UseStream destination(next);
  return autograd::record("wait", tensors, tensors, [](const Tensors& grads, Needs) {
    return Gradients(grads.begin(), grads.end());
  });
}

void wait_stream(const StreamPtr& next, const StreamPtr& previous) {
  if (next != previous) next->wait(previous->record());
}

void record_stream(const Tensor& tensor, const StreamPtr& stream) {
  if (DeviceQueue* queue = stream->queue(); queue != nullptr && tensor.device().is_cuda()) {
    // The task holds the memory until the stream has issued what came before.
    stream->enqueue([queue, storage = tensor.storage()] { queue->keep(*storage); });
  } else {
    stream->record().then([keep = tensor.storage()](const std::exception_ptr&) {});
  }
}

}  // namespace troupe
