#include "transfer/router.hpp"

#include <algorithm>
#include <ranges>

#include "transfer/tensor_message.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/copy_wait.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {
namespace {

bool has_bytes(const Tensor& x) { return x.defined() && x.numel() > 0; }

std::vector<std::optional<TransferHeader::Item>> items_of(const TensorMessage& message) {
  std::vector<std::optional<TransferHeader::Item>> items;
  for (const Tensor& x : tensors_in(message)) {
    items.emplace_back();
    if (x.defined()) items.back() = {x.dtype(), x.shape(), x.requires_grad()};
  }
  return items;
}

int64_t bytes_in(const TransferHeader& header) {
  int64_t bytes = 0;
  for (const auto& item : header.items)
    bytes += item ? item->shape.product() * size_of(item->dtype) : 0;
  return bytes;
}

}  // namespace

Router::Router(Exchange& exchange, const Job& job, int stage, StreamPtr compute, Guard guard)
    : exchange_(&exchange),
      job_(&job),
      stage_(stage),
      guard_(std::move(guard)),
      compute_(std::move(compute)),
      copy_(exchange.node().new_stream(1, device())),
      link_(device().is_cuda() ? exchange.node().new_stream(1, device()) : nullptr),
      download_(device().is_cuda() ? exchange.node().new_stream(1, device()) : nullptr),
      links_(device(), stage,
             std::chrono::duration<double>(exchange.node().options().patience).count(),
             std::bind_front(&Router::report_lost, this)) {}

Ready Router::mark() const { return device().is_cuda() ? Ready(compute_->record()) : std::nullopt; }

void Router::send(int stage, const Address& to, TensorMessage message, const Ready& ready) {
  const uint64_t epoch = epoch_of(message);
  if (job_->mesh.links_gpus(stage_, stage)) {
    const TransferHeader header{transfer_of(message, stage_, stage), to, message,
                                items_of(message)};
    offer(epoch, header.transfer, [=, this] {
      links_.run_watched(epoch, {{stage}, bytes_in(header), ready},
                         [&] { send_to_gpu(header, ready.value()); });
    });
  } else if (!ready || (to.node == exchange_->id() && is_on_gpu(stage))) {
    deliver(*exchange_, to, std::move(message), ready);
  } else {
    download_->enqueue(guard_(epoch, "reading its results", [=, this] {
      download_->wait(*ready);
      Tensors tensors = tensors_in(message);
      for (Tensor& x : tensors) {
        if (x.defined()) x = x.to_host(x.dtype()).requires_grad_(x.requires_grad());
      }
      deliver(*exchange_, to, with_tensors(message, tensors));
    }));
  }
}

Tensors Router::receive(int stage, Tensors tensors, const Ready& ready,
                        std::vector<Event>& writes) const {
  const auto is_here = [&](const Tensor& x) { return !x.defined() || x.device() == device(); };
  if (ready && std::ranges::all_of(tensors, is_here)) {
    writes.push_back(*ready);
    return tensors;
  }
  if (ready) copy_->wait(*ready);
  const NodeId sender =
      stage == Wiring::driver ? job_->driver.node : job_->mesh.workers[stage].node;
  if (device().is_cpu() && (sender != exchange_->id() || stage == stage_)) return tensors;
  for (Tensor& x : tensors) {
    if (x.defined()) x = copy(copy_, compute_, {x.detach()})[0].requires_grad_(x.requires_grad());
  }
  writes.push_back(copy_->record());
  return tensors;
}

void Router::expect(uint64_t epoch, const std::vector<Transfer>& transfers) {
  const std::scoped_lock lock(mutex_);
  if (epoch < oldest_epoch_) return;
  expected_.insert(expected_.end(), transfers.begin(), transfers.end());
  queue_offers();
}

void Router::queue_sum(uint64_t epoch, Stream::Task task) {
  const std::scoped_lock lock(mutex_);
  if (epoch < oldest_epoch_) return;
  expected_.push_back({.kind = Transfer::Kind::replica_sum, .subject = sums_++});
  offers_[expected_.back()] = std::move(task);
  queue_offers();
}

bool Router::has_gpu_links() const {
  return std::ranges::any_of(std::views::iota(0, job_->mesh.stages()),
                             [this](int other) { return job_->mesh.links_gpus(stage_, other); });
}

void Router::watch(uint64_t epoch, double now) {
  for (const auto& [peer, count] : links_.watchdog().take_news()) {
    exchange_->send(job_->stage_address(peer), ExchangesStarted{epoch, stage_, count});
  }
  links_.check(epoch, now);
}

void Router::report_lost(uint64_t epoch, const Watchdog::Stall& stall) const {
  const Mesh& mesh = job_->mesh;
  const int next_replica = mesh.replicas_of(stage_)[(mesh.replica_of(stage_) + 1) % mesh.replicas];
  const int peer = stall.peer == GpuLinks::replicas ? next_replica : stall.peer;
  exchange_->send(job_->driver,
                  PeerLost{epoch, stage_, mesh.workers[peer].node, stall.cause, true});
}

void Router::receive(const TransferHeader& header) {
  const uint64_t epoch = epoch_of(header.message);
  offer(epoch, header.transfer, [=, this] {
    links_.run_watched(epoch, {{header.transfer.from}, bytes_in(header)},
                       [&] { receive_from_gpu(header); });
  });
}

void Router::offer(uint64_t epoch, const Transfer& transfer, std::function<void()> work) {
  std::string what =
      fmt::format("moving tensors from stage {} to stage {}", transfer.from, transfer.to);
  const std::scoped_lock lock(mutex_);
  if (epoch < oldest_epoch_) return;
  offers_[transfer] = guard_(epoch, std::move(what), std::move(work));
  queue_offers();
}

void Router::queue_offers() {
  for (; !expected_.empty() && offers_.contains(expected_.front()); expected_.pop_front()) {
    link_->enqueue(std::move(offers_.extract(expected_.front()).mapped()));
  }
}

void Router::abort_before(uint64_t epoch) {
  {
    const std::scoped_lock lock(mutex_);
    oldest_epoch_ = std::max(oldest_epoch_, epoch);
    expected_.clear();
    offers_.clear();
    sums_ = 0;
  }
  links_.abort_before(epoch);
}

void Router::send_to_gpu(TransferHeader header, const Event& ready) {
  const int peer = header.transfer.to;
  const Tensors tensors = tensors_in(header.message);
  header.message = with_tensors(header.message, Tensors(tensors.size()));
  std::shared_ptr<Communicator> link = links_.find(peer);
  if (!link) header.new_link = backend(device()).communicator_id();
  exchange_->send(job_->stage_address(peer), header);
  if (!link) link = links_.open(epoch_of(header.message), peer, header.new_link);

  link_->wait(ready);
  Tensors packed;  // Beforehand, since a group holds back only the communicator's own work.
  for (const Tensor& x : tensors) {
    if (has_bytes(x)) packed.push_back(x.detach().contiguous());
  }
  link->group([&] {
    for (const Tensor& x : packed) link->send(x, links_.rank_of(peer));
  });
}

void Router::receive_from_gpu(const TransferHeader& header) {
  const int peer = header.transfer.from;
  const std::shared_ptr<Communicator> link =
      header.new_link.empty() ? links_.find(peer)
                              : links_.open(epoch_of(header.message), peer, header.new_link);
  if (!link) throw Error("the pass was called off");

  Tensors tensors;
  for (const auto& item : header.items) {
    Tensor& x = tensors.emplace_back();
    if (item) x = empty(item->shape, {item->dtype, device()}).requires_grad_(item->requires_grad);
  }
  link->group([&] {
    for (const Tensor& x : tensors) {
      if (has_bytes(x)) link->receive(x.detach(), links_.rank_of(peer));
    }
  });
  deliver(*exchange_, header.to, with_tensors(header.message, tensors), link_->record());
}

}  // namespace troupe::pipeline
