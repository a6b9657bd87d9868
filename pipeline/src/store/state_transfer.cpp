#include "store/state_transfer.hpp"

#include <caf/scoped_actor.hpp>

#include "troupe/actors/links.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {
namespace {

/// Packs tensors into pieces of one size, and sends each when it is full.
class PieceSender {
 public:
  PieceSender(Exchange& exchange, const SendState& request)
      : exchange_(&exchange), request_(&request), self_(exchange.system()) {
    const auto handle = caf::actor_cast<caf::actor>(self_);
    address_ = exchange.enroll(fmt::format("state-sender/{}", handle.id()), handle);
    exchange.watch(request.to.node, handle);
  }

  void add(const StateKey& key, const KeptTensor& tensor) {
    const int64_t total = tensor.layout().bytes();
    std::optional<MemoryLayout> layout = tensor.layout();
    for (int64_t position = 0; layout || position < total;) {
      if (!buffer_.defined()) buffer_ = empty({request_->piece_bytes}, DType::u8);
      const int64_t bytes = std::min(total - position, request_->piece_bytes - filled_);
      tensor.read(position, {buffer_.raw_data() + filled_, static_cast<size_t>(bytes)});
      parts_.push_back({key, std::exchange(layout, {}), position, bytes});
      position += bytes;
      filled_ += bytes;
      if (filled_ == request_->piece_bytes) flush();
    }
  }

  void finish() {
    if (!parts_.empty()) flush();
    while (unanswered_ > 0) await_answer();
  }

 private:
  void flush() {
    constexpr int window = 4;
    if (unanswered_ == window) await_answer();
    exchange_->send({request_->to.node, keeper_name},
                    StatePiece{address_, request_->driver.name, request_->run, request_->id,
                               std::exchange(parts_, {}),
                               std::exchange(buffer_, {}).narrow(0, 0, std::exchange(filled_, 0))});
    ++unanswered_;
  }

  void await_answer() {
    std::string failure;
    self_->receive([&](const PieceTaken& answer) { failure = answer.refusal; },
                   [&](const NodeLost& lost) { failure = lost.cause; },
                   [&](const caf::exit_msg&) { failure = "the node is ending"; });
    if (!failure.empty()) throw NodeError(failure);
    --unanswered_;
  }

  Exchange* exchange_;
  const SendState* request_;
  caf::scoped_actor self_;
  Address address_;
  std::vector<StatePiece::Part> parts_;
  Tensor buffer_;
  int64_t filled_ = 0;
  int unanswered_ = 0;
};

}  // namespace

void ensure_link(Node& node, const Cluster::Worker& worker) {
  if (node.links().contains(worker.node)) return;
  if (worker.address.port == 0 || node.connect(worker.address) != worker.node) {
    throw NodeError("there is no link to {}", worker.name);
  }
}

StateSent send_state(Exchange& exchange, const SendState& request, KeptTensors tensors,
                     const WeightCache& cache) {
  StateSent result{request.id};
  try {
    ensure_link(exchange.node(), request.to);
    PieceSender sender(exchange, request);
    for (auto& [key, kept] : tensors) {
      const KeptPtr tensor = kept ? std::move(kept) : cache.read(key.origin);
      if (!tensor) {
        result.missing.push_back(key);
        continue;
      }
      sender.add(key, *tensor);
      result.bytes += tensor->layout().bytes();
    }
    sender.finish();
  } catch (...) {
    result.failure = current_error();
  }
  return result;
}

}  // namespace troupe::pipeline
