#include "core/capture.hpp"

#include <algorithm>
#include <atomic>

#include "core/history.hpp"
#include "troupe/tensor/elementwise.hpp"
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

Capture::Leaf* Capture::Effects::find(const Tensor& leaf) {
  const auto found =
      std::ranges::find_if(leaves, [&](const Leaf& noted) { return noted.tensor.is(leaf); });
  return found == leaves.end() ? nullptr : &*found;
}

Capture::Leaf& Capture::meet(const Tensor& leaf) {
  Leaf* noted = effects_->find(leaf);
  if (noted == nullptr)
    noted = &effects_->leaves.emplace_back(Leaf{leaf, autograd::peek_grad(leaf)});
  noted->is_met = true;
  return *noted;
}

void Capture::note_reading(const Tensor& leaf) {
  Leaf& noted = meet(leaf);
  noted.is_read = true;
  noted.is_read_while_unsure |= noted.may_be_missed && !noted.is_sure;
  noted.is_read_first |= !noted.is_set && !noted.is_sure && !noted.may_be_missed;
}

void Capture::note_setting(const Tensor& leaf, bool is_defined) {
  Leaf& noted = meet(leaf);
  noted.is_set = true;
  noted.is_set_in_branch |= branches_ > 0;
  noted.is_sure = is_defined;
  if (noted.is_reached.defined()) noted.is_reached.copy_(false);
}

void Capture::note_addition(const Tensor& leaf, const Tensor& condition) {
  Leaf& noted = meet(leaf);
  noted.is_set_in_branch |= branches_ > 0 && !autograd::peek_grad(leaf).defined();
  if (branches_ == 0 && !condition.defined()) {
    noted.is_sure = true;
    return;
  }
  noted.may_be_missed = true;
  if (const Tensor& flag = noted.is_reached; flag.defined()) {
    flag.copy_(condition.defined() ? Operand(logical_or(flag, condition)) : true);
  }
}

bool Capture::has_accessed_grad(const Tensor& leaf) const {
  const Leaf* noted = effects_->find(leaf);
  return noted != nullptr && (noted->is_read || noted->is_set);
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
