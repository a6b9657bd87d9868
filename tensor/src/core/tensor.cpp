#include "troupe/tensor/tensor.hpp"

#include <bit>
#include <ostream>

#include "core/capture.hpp"
#include "core/guards.hpp"
#include "core/history.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/snapshot_scope.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe {

struct Tensor::Impl {
  struct View {
    std::shared_ptr<Storage> storage;
    DType dtype;
    Shape shape;
    Strides strides;
    int64_t offset;
  };

  View view;
  autograd::History history;
  std::shared_ptr<Impl> leader;  // If set, the leader's view and history are used instead.
  uint64_t moves = 0;
};

Storage::Storage(Device device, std::byte* data, int64_t bytes)
    : device_(device), data_(data), bytes_(bytes), serial_(next_serial()) {}

uint64_t Storage::next_serial() {
  static std::atomic<uint64_t> count = 0;
  return count.fetch_add(1, std::memory_order_relaxed) + 1;
}

namespace {

bool fits(const Shape& shape, const Strides& strides, int64_t offset, int64_t elements) {
  if (shape.size() != strides.size() || offset < 0) return false;
  if (shape.product() == 0) return true;
  int64_t room = elements - 1 - offset;
  for (int d = 0; d < shape.size() && room >= 0; ++d) {
    int64_t reach = 0;
    if (strides[d] < 0 || __builtin_mul_overflow(shape[d] - 1, strides[d], &reach)) return false;
    room -= reach;
  }
  return room >= 0;
}

}  // namespace

Tensor::Tensor(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape,
               const Strides& strides, int64_t offset) {
  if (!storage) throw Error("Tensor: the storage is null");
  if (const int64_t elements = storage->bytes() / size_of(dtype);
      !fits(shape, strides, offset, elements)) {
    throw ShapeError("Tensor: the shape {} with strides {} at offset {} does not fit {} elements",
                     shape, strides, offset, elements);
  }
  if (shape.product() == 0) offset = 0;
  impl_ = std::make_shared<Impl>(Impl::View{std::move(storage), dtype, shape, strides, offset});
  take_pin(nullptr);
}

Tensor::Tensor() noexcept = default;
Tensor::~Tensor() = default;

Tensor::Tensor(const Tensor& other) : impl_(other.impl_) {
  other.note_read();
  take_pin(other.pin_);
}

Tensor::Tensor(Tensor&& other) noexcept : pin_(std::move(other.pin_)) {
  if (Guards* guards = Guards::current()) {
    guards->note_identity(other.identity_);
    guards->note_assignment(other.identity_, other.impl_.get(), nullptr);
  } else {
    other.identity_.reset();
  }
  impl_ = std::move(other.impl_);
}

Tensor& Tensor::operator=(const Tensor& other) {
  if (this != &other) *this = Tensor(other);
  return *this;
}

Tensor& Tensor::operator=(Tensor&& other) noexcept {
  Tensor taken(std::move(other));
  if (Guards* guards = Guards::current()) {
    guards->note_assignment(identity_, impl_.get(), taken.impl_.get());
  } else if (taken.impl_ != impl_) {
    identity_.reset();
  }
  impl_.swap(taken.impl_);
  pin_.swap(taken.pin_);
  return *this;
}

void Tensor::note_read() const {
  if (Guards* guards = Guards::current()) guards->note_identity(identity_);
}

void Tensor::take_pin(const std::shared_ptr<const Pin>& inherited) {
  const SnapshotScope* scope = SnapshotScope::current();
  if (scope != nullptr && scope->task() && impl_) pin_ = scope->task()->pin(*this, inherited);
}

bool Tensor::defined() const {
  note_read();
  return impl_ != nullptr;
}

bool Tensor::is(const Tensor& other) const {
  note_read();
  other.note_read();
  return impl_ == other.impl_;
}

// Every accessor comes here, so the usual case is kept short.
inline Tensor::Impl& Tensor::impl() const {
  const bool is_plain = impl_ && !impl_->leader && Guards::current() == nullptr;
  return is_plain ? *impl_ : *shared_impl();
}

[[gnu::noinline]] const std::shared_ptr<Tensor::Impl>& Tensor::shared_impl() const {
  if (!impl_) throw Error("the tensor is undefined");
  const std::shared_ptr<Impl>* own = &impl_;
  while ((*own)->leader) own = &(*own)->leader;
  if (Guards* guards = Guards::current()) {
    guards->note_identity(identity_);
    guards->note_moves({impl_, &impl_->moves});
    guards->note_moves({*own, &(*own)->moves});
    guards->note_switch({*own, &(*own)->history.leaf_requires_grad});
  }
  return *own;
}

void Tensor::follow(const Tensor& leader) const {
  std::shared_ptr<Impl> target = leader.shared_impl();
  if (target == shared_impl()) return;
  impl_->leader = std::move(target);
  impl_->view.storage = nullptr;
  impl_->history.grad = Tensor();
  Guards::count_move(impl_->moves);
}

bool Tensor::is_only_handle() const { return impl_.use_count() == 1 && storage().use_count() == 1; }

bool Tensor::is_follower() const { return &impl() != impl_.get(); }

Tensor Tensor::leader() const {
  Tensor handle;
  handle.impl_ = shared_impl();
  return handle;
}

DType Tensor::dtype() const { return impl().view.dtype; }
Device Tensor::device() const { return storage()->device(); }
const Shape& Tensor::shape() const { return impl().view.shape; }
const Strides& Tensor::strides() const { return impl().view.strides; }
int64_t Tensor::offset() const { return impl().view.offset; }
std::byte* Tensor::raw_data() const { return storage()->data() + offset() * size_of(dtype()); }
autograd::History& Tensor::history() const { return impl().history; }

// Every operation comes here for each operand, if only to learn its device.
const std::shared_ptr<Storage>& Tensor::storage() const {
  const std::shared_ptr<Storage>& storage = impl().view.storage;
  if (Capture* capture = Capture::current()) capture->memory().used.insert(storage);
  return storage;
}

bool Tensor::is_contiguous() const {
  const Impl::View& view = impl().view;
  int64_t expected = 1;
  for (int d = view.shape.size() - 1; d >= 0; expected *= view.shape[d--]) {
    if (view.shape[d] != 1 && view.strides[d] != expected) return numel() == 0;
  }
  return true;
}

void Tensor::expect_dtype(DType expected) const {
  if (dtype() != expected) throw TypeError("data: the tensor holds {}, not {}", dtype(), expected);
}

void Tensor::expect_one_element() const {
  if (numel() != 1) throw ShapeError("item: the shape {} is not one element", shape());
}

Tensor Tensor::to_host(DType dtype) const {
  refuse_capture(device(), "read a value on the host",
                 "decide with cond or while_loop, or return the tensor");
  const Tensor host = detach().to(TensorOptions{dtype}).contiguous();
  current_stream(device())->synchronize();
  return host;
}

void Tensor::set_data(const Tensor& other) const {
  if (requires_grad() && !is_floating(other.dtype())) {
    throw TypeError("set_data: a tensor that requires a gradient cannot hold {}", other.dtype());
  }
  Snapshots::before_move(*storage());
  impl().view = other.impl().view;
  Guards::count_move(impl().moves);
  // The accumulator and the graphs' buffer were made for the old shape and type.
  history().accumulator.reset();
  history().graph_buffer.reset();
}

Tensor Tensor::detach() const {
  Tensor alias;
  alias.impl_ = std::make_shared<Impl>(impl().view);
  alias.take_pin(pin_);
  return alias;
}

bool Tensor::requires_grad() const { return history().leaf_requires_grad || history().origin.node; }

Tensor Tensor::requires_grad_(bool required) const {
  if (history().origin.node) {
    throw Error("requires_grad_: {} made this tensor, so it is no leaf; detach() it first",
                history().origin.node->name());
  }
  if (required && !is_floating(dtype())) {
    throw TypeError("requires_grad_: {} is not floating point", dtype());
  }
  history().leaf_requires_grad = required;
  return *this;
}

Tensor Tensor::grad() const {
  if (is_follower()) return {};  // So that a loop over parameters sees a tied gradient once.
  const Tensor& gradient = autograd::peek_grad(*this);
  if (Capture* capture = Capture::on(device())) {
    capture->note_reading(*this);
  } else if (gradient.defined() && gradient.history().is_graph_memory) {
    history().grad = autograd::empty_sum(*this).copy_(gradient);
  }
  return gradient;
}

void Tensor::set_grad(Tensor grad) const {
  if (grad.defined() && (grad.shape() != shape() || grad.dtype() != dtype())) {
    throw ShapeError("set_grad: {}{} is no gradient for {}{}", grad.dtype(), grad.shape(), dtype(),
                     shape());
  }
  if (is_follower() && !grad.defined()) return;
  if (Capture* capture = Capture::on(device())) {
    capture->note_setting(leader(), grad.defined());
  } else {
    history().context_gradient = autograd::ContextGradient::none;
  }
  history().grad = std::move(grad);
  history().row_terms.clear();
}

void Tensor::backward(const Tensor& gradient, bool retain_graph) const {
  if (!requires_grad())
    throw Error("backward: the tensor depends on nothing that needs a gradient");
  if (!gradient.defined() && numel() != 1) {
    throw ShapeError("backward: the shape {} is not one element; pass its gradient", shape());
  }
  autograd::backward({autograd::gradient_edge(*this)},
                     {gradient.defined() ? gradient : ones_like(*this)},
                     {.retain_graph = retain_graph});
}

std::string to_string(const Tensor& tensor) {
  constexpr int64_t most = 16;
  if (!tensor.defined()) return "undefined";
  if (Capture::on(tensor.device()) != nullptr) {
    return fmt::format("{}{} [being captured]", tensor.dtype(), tensor.shape());
  }
  if (is_quantized(tensor.dtype())) return fmt::format("{}{}", tensor.dtype(), tensor.shape());
  const Tensor shown = tensor.detach().reshape({-1}).slice(0, 0, most);
  std::string text;
  for (int64_t i = 0; i < shown.numel(); ++i) {
    text += i == 0 ? "" : ", ";
    text += is_floating(tensor.dtype()) ? fmt::format("{:.6g}", shown[i].item())
                                        : fmt::to_string(shown[i].item<int64_t>());
  }
  return fmt::format("{}{} [{}{}]", tensor.dtype(), tensor.shape(), text,
                     tensor.numel() > most ? ", ..." : "");
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << to_string(tensor);
}

const std::byte* Operand::raw_data() const {
  static_assert(std::endian::native == std::endian::little, "a bool is its integer's first byte");
  if (is_tensor()) return tensor_.raw_data();
  return dtype_ == DType::f64 ? reinterpret_cast<const std::byte*>(&real_)
                              : reinterpret_cast<const std::byte*>(&integer_);
}

}  // namespace troupe
