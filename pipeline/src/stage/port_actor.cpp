// A stage on a GPU has a port actor, which moves the tensors that it exchanges with other GPUs. The
// message goes as a `TransferHeader`, without them, and they follow over a communicator. The port
// feeds sends and receives to the link stream in the order of transfers.hpp, whenever they come.

#include "stage/stage.hpp"
#include "transfer/tensor_message.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {
namespace {

bool has_bytes(const Tensor& x) { return x.defined() && x.numel() > 0; }

void send_tensors(Stage& stage, const Outbound& outbound) {
  const int peer = outbound.transfer.to;
  const Tensors tensors = tensors_in(outbound.message);
  TransferHeader header{outbound.transfer, outbound.to,
                        with_tensors(outbound.message, Tensors(tensors.size()))};
  for (const Tensor& x : tensors) {
    header.items.emplace_back();
    if (x.defined()) header.items.back() = {x.dtype(), x.shape(), x.requires_grad()};
  }
  std::shared_ptr<Communicator> link = stage.links().find(peer);
  if (!link) header.new_link = backend(stage.device()).communicator_id();
  stage.exchange().send(stage.job().port_address(peer), header);
  if (!link) link = stage.links().open(epoch_of(outbound.message), peer, header.new_link);

  stage.link_stream()->wait(outbound.ready);
  Tensors packed;  // Beforehand, since a group holds back only the communicator's own work.
  for (const Tensor& x : tensors) {
    if (has_bytes(x)) packed.push_back(x.detach().contiguous());
  }
  link->group([&] {
    for (const Tensor& x : packed) link->send(x, stage.links().rank_of(peer));
  });
}

void receive_tensors(Stage& stage, const TransferHeader& header) {
  const int peer = header.transfer.from;
  const std::shared_ptr<Communicator> link =
      header.new_link.empty() ? stage.links().find(peer)
                              : stage.links().open(epoch_of(header.message), peer, header.new_link);
  if (!link) throw Error("the pass was called off");

  Tensors tensors;
  for (const auto& item : header.items) {
    Tensor& x = tensors.emplace_back();
    if (item) x = empty(item->shape, {item->dtype, stage.device()}).requires_grad_(item->marked);
  }
  link->group([&] {
    for (const Tensor& x : tensors) {
      if (has_bytes(x)) link->receive(x.detach(), stage.links().rank_of(peer));
    }
  });
  deliver(stage.exchange(), header.to, with_tensors(header.message, tensors),
          stage.link_stream()->record());
}

class PortActor final : public StageMember {
 public:
  using StageMember::StageMember;

  const char* name() const override { return "troupe.port"; }

  void on_exit() override {
    drop_all();
    StageMember::on_exit();
  }

  caf::behavior make_behavior() override {
    return {
        [this](const Expect& expect) {
          for (const Transfer& transfer : expect.transfers) add(transfer);
        },
        [this](const Outbound& outbound) { offer(outbound, send_tensors); },
        [this](const TransferHeader& header) { offer(header, receive_tensors); },
        [this](const Reset& reset) {
          epoch_ = reset.epoch;
          drop_all();
        },
    };
  }

 private:
  void add(const Transfer& transfer) {
    work_list_.add([this, transfer] {
      auto entry = offers_.extract(transfer);
      return entry ? std::move(entry.mapped()) : nullptr;
    });
  }

  template <class T>
  void offer(const T& message, void (*work)(Stage&, const T&)) {
    if (epoch_of(message.message) != epoch_) return;
    const auto what = [from = message.transfer.from, to = message.transfer.to] {
      return fmt::format("moving tensors from stage {} to stage {}", from, to);
    };
    offers_[message.transfer] =
        stage().task(epoch_, what,
                     [&stage = stage(), message, work](Stage::Contents&) { work(stage, message); });
    work_list_.poll();
  }

  void drop_all() {
    work_list_.clear();
    offers_.clear();
  }

  uint64_t epoch_ = 0;
  std::map<Transfer, Stream::Task> offers_;
  WorkList work_list_{[this](Stream::Task job) { stage().link_stream()->enqueue(std::move(job)); }};
};

}  // namespace

caf::actor spawn_port(const std::shared_ptr<Stage>& stage) {
  caf::actor actor = stage->exchange().system().spawn<PortActor>(stage);
  stage->exchange().enroll(stage->job().port_address(stage->index()).name, actor);
  return actor;
}

}  // namespace troupe::pipeline
