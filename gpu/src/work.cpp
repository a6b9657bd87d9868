#include "work.hpp"

#include "check.hpp"
#include "graph.hpp"
#include "layout.hpp"
#include "queue.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::gpu {

Work::Work(Device device) : use_device_(device.index), queue_(Queue::current(device)) {}

Span<std::byte> Work::declare(const Tensor& x, bool writes) {
  if (!x.defined()) return {};
  const auto* storage = dynamic_cast<const BlockStorage*>(x.storage().get());
  if (storage == nullptr) {
    throw Error("a kernel on cuda:{} was given a tensor on {}; move it with to()", device(),
                x.device());
  }
  if (is_on_scratch_) return scratch_for(x);
  use(storage->block());
  const int64_t bytes = extent(x);
  accesses_.push_back({{x.raw_data(), bytes}, writes});
  return {x.raw_data(), bytes};
}

// At the same offset from a multiple of 256, since a plan relies on its operands' alignment.
Span<std::byte> Work::scratch_for(const Tensor& x) {
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(x.raw_data()) % 256);
  const int64_t bytes = extent(x);
  const BlockPtr block = queue_.gpu().memory().allocate(offset + bytes, queue_.lane());
  use(block);
  temporaries_.push_back(block);
  check(cudaMemsetAsync(block->data() + offset, 0, bytes, stream()), "clearing memory");
  return {block->data() + offset, bytes};
}

void Work::use(const BlockPtr& block) {
  if (Capture* capture = queue_.mode().capture) {
    capture->hold(block);
  } else if (!is_skipped()) {
    block->use_on(queue_.lane());
  }
}

std::byte* Work::staging(int64_t bytes) {
  const BlockPtr block = queue_.gpu().pinned_memory().allocate(bytes, queue_.lane());
  use(block);
  temporaries_.push_back(block);
  return block->data();
}

void* Work::workspace(int64_t bytes) {
  if (bytes == 0) return nullptr;
  const Tensor room = empty({bytes}, {DType::u8, queue_.gpu().device()});
  temporaries_.push_back(room.storage());
  return writes<std::byte>(room).data;
}

Fault* Work::fault() {
  Capture* capture = queue_.mode().capture;
  return reinterpret_cast<Fault*>((capture != nullptr ? capture->fault() : queue_.fault())->data());
}

void Work::hold(std::shared_ptr<const void> plan) {
  if (Capture* capture = queue_.mode().capture) capture->hold_plan(plan);
  temporaries_.push_back(std::move(plan));
}

cudaStream_t Work::stream() const {
  const Capture* capture = queue_.mode().capture;
  return capture != nullptr ? capture->stream() : queue_.lane().stream();
}

int Work::device() const { return queue_.gpu().index(); }
int Work::processors() const { return queue_.gpu().processors(); }
bool Work::is_rehearsal() const { return queue_.mode().rehearsing; }

void Work::expect_may_create(std::string_view what) const {
  if (queue_.mode().capture == nullptr) return;
  throw Error("{} cannot be made during a capture; the warm-up must do the same work", what);
}

}  // namespace troupe::gpu
