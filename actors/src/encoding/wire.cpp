#include "troupe/actors/wire.hpp"

namespace troupe::wire {
namespace {

enum class TensorState : uint8_t { undefined, plain, requires_grad, live };

}  // namespace

Nested::Nested(int& depth) : depth_(&depth) {
  if (depth == max_nesting) {
    throw Error("the message nests lists and maps more than {} deep", max_nesting);
  }
  ++depth;
}

std::string_view Reader::bytes(uint64_t count) {
  if (count > body_.size()) throw Error("the message ends {} bytes early", count - body_.size());
  const std::string_view bytes = body_.substr(0, count);
  body_.remove_prefix(count);
  return bytes;
}

Tensor Reader::tensor() {
  if (tensors_.empty()) throw Error("the message lacks a tensor");
  return std::exchange(tensors_, tensors_.subspan(1)).front();
}

const std::any& Reader::attachment() {
  if (attachments_.empty()) throw Error("the message lacks a reference");
  return std::exchange(attachments_, attachments_.subspan(1)).front();
}

uint64_t Reader::index(uint64_t bound) {
  const auto value = next<uint64_t>();
  if (value >= bound) throw Error("the message has {} where less than {} fits", value, bound);
  return value;
}

void Reader::finish() const {
  if (!body_.empty() || !tensors_.empty()) {
    throw Error("the message has {} bytes and {} tensors too many", body_.size(), tensors_.size());
  }
}

void Codec<std::string>::write(Writer& out, const std::string& text) {
  out(uint64_t{text.size()});
  out.bytes(text);
}

void Codec<std::string>::read(Reader& in, std::string& text) { text = in.bytes(in.length()); }

void Codec<Dims>::write(Writer& out, const Dims& dims) {
  out(std::vector(dims.begin(), dims.end()));
}

void Codec<Dims>::read(Reader& in, Dims& dims) { dims = Dims(in.next<std::vector<int64_t>>()); }

void Codec<Tensor>::write(Writer& out, const Tensor& tensor) {
  if (!tensor.defined()) {
    out(TensorState::undefined);
  } else if (out.mode() == TensorMode::live) {
    out(TensorState::live);
    out.tensor(tensor);
  } else {
    out(tensor.requires_grad() ? TensorState::requires_grad : TensorState::plain);
    out.tensor(tensor.to_host(tensor.dtype()));
  }
}

void Codec<Tensor>::read(Reader& in, Tensor& tensor) {
  const auto state = in.next<TensorState>();
  if (state > TensorState::live) throw Error("the message has a tensor of an unknown kind");
  tensor = state == TensorState::undefined ? Tensor() : in.tensor();
  if (state == TensorState::plain || state == TensorState::requires_grad) {
    tensor = tensor.detach().requires_grad_(state == TensorState::requires_grad);
  }
}

}  // namespace troupe::wire
