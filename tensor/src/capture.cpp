#include "capture.hpp"

#include <algorithm>
#include <atomic>

#include "troupe/tensor/graph.hpp"

namespace troupe {
namespace {

std::atomic<uint64_t> captures_begun = 0;

}  // namespace

Capture::Capture(StreamPtr outer, Effects& effects)
    : outer_(std::move(outer)), effects_(&effects), id_(++captures_begun) {
  open_ = this;
}

Capture::~Capture() { open_ = nullptr; }

Capture* Capture::on(Device device) {
  const bool applies = open_ != nullptr && open_->outer_->device() == device;
  return applies ? open_ : nullptr;
}

uint64_t Capture::current_id() { return open_ == nullptr ? 0 : open_->id_; }

void Capture::note_gradient(const Tensor& leaf) {
  const auto is_it = [&](const Leaf& noted) { return noted.tensor.is(leaf); };
  if (std::ranges::none_of(effects_->leaves, is_it))
    effects_->leaves.push_back({leaf, leaf.grad()});
}

void Capture::expect_within_reach(std::string_view action, const Tensor& x) const {
  const Device device = outer_->device();
  if (x.device() == device || effects_->memory.made.contains(x.storage())) return;
  throw Error(
      "cannot {0} an earlier tensor {1}{2} on {3} while capturing a graph on {4}, whose "
      "replays do not reach it; move it to {4} beforehand",
      action, x.dtype(), x.shape(), x.device(), device);
}

void note_made(const std::shared_ptr<Storage>& storage) {
  if (Capture* capture = Capture::current()) capture->memory().made.insert(storage);
}

bool is_capturing() { return Capture::current() != nullptr; }

void refuse_capture(Device device, std::string_view action, std::string_view remedy) {
  if (Capture::on(device) != nullptr) {
    throw Error("cannot {} while capturing a graph on {}; {}", action, device, remedy);
  }
}

}  // namespace troupe
