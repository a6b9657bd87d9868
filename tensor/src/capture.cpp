#include "capture.hpp"

#include <algorithm>
#include <atomic>

#include "troupe/tensor/graph.hpp"

namespace troupe {
namespace {

thread_local Capture* open_capture = nullptr;
std::atomic<uint64_t> captures_begun = 0;

}  // namespace

Capture::Capture(StreamPtr outer, Effects& effects)
    : outer_(std::move(outer)), effects_(&effects), id_(++captures_begun) {
  open_capture = this;
}

Capture::~Capture() { open_capture = nullptr; }

Capture* Capture::on(Device device) {
  const bool applies = open_capture != nullptr && open_capture->outer_->device() == device;
  return applies ? open_capture : nullptr;
}

uint64_t Capture::current_id() { return open_capture == nullptr ? 0 : open_capture->id_; }

void Capture::note_gradient(const Tensor& leaf) {
  const auto is_it = [&](const Leaf& noted) { return noted.tensor.is(leaf); };
  if (std::ranges::none_of(effects_->leaves, is_it))
    effects_->leaves.push_back({leaf, leaf.grad()});
}

bool is_capturing() { return open_capture != nullptr; }

void refuse_capture(Device device, std::string_view action, std::string_view remedy) {
  if (Capture::on(device) != nullptr) {
    throw Error("cannot {} while capturing a graph on {}; {}", action, device, remedy);
  }
}

}  // namespace troupe
