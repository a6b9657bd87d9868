#include "stage/stage.hpp"

#include <set>

#include "transfer/tensor_message.hpp"

namespace troupe::pipeline {
namespace {

/// The text of the exception being handled, with what to do about it if memory ran out.
std::string current_cause(bool fatal) {
  try {
    throw;
  } catch (const OutOfMemory& error) {
    // An allocator's own remedy knows nothing of pipelines. What is fatal, building and updating,
    // needs room for weights and their state; the rest needs it mostly for activations.
    const std::string_view cause = error.what();
    return fmt::format("{}; use {}", cause.substr(0, cause.rfind("; use ")),
                       fatal ? "more stages, each on a device of its own"
                             : "more microbatches, a smaller batch, recomputation or more stages");
  } catch (...) {
    return current_error();
  }
}

}  // namespace

Stage::Stage(Exchange& exchange, Job job, int index)
    : exchange_(&exchange),
      job_(std::move(job)),
      index_(index),
      compute_(exchange.node().new_stream(job_.threads, device())),
      copy_(exchange.node().new_stream(1, device())),
      link_(device().is_cuda() ? exchange.node().new_stream(1, device()) : nullptr),
      download_(device().is_cuda() ? exchange.node().new_stream(1, device()) : nullptr),
      links_(device(), index),
      replica_sum_(job_.replicas > 1 ? std::make_unique<ReplicaSum>(*this) : nullptr) {}

// The node may now be idle for long, so it does not hold on to the job's memory.
Stage::~Stage() {
  replica_sum_.reset();
  snapshot_.take("", {});
  contents_ = {};
  try {
    release_cached_memory(device());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The device has failed, which the stage has reported.
  }
  reply(Stopped{index_});
}

Wiring Stage::build() {
  const Model model = job_.model.make();
  const Wiring wiring(model);
  link(wiring);

  std::map<int, const BuiltLayer*> layers;
  for (int i = 0; i < std::ssize(job_.placement); ++i) {
    if (job_.placement[i] != index_) continue;
    const Partition& partition = contents_.partitions.try_emplace(i, job_, model, i).first->second;
    for (const BuiltLayer& layer : partition.layers()) layers[layer.index()] = &layer;
  }
  contents_.weights.emplace(job_, model, index_, layers);
  if (replica_sum_) replica_sum_->attach(*contents_.weights, layers);
  return wiring;
}

// Of two nodes, the one in the earlier place dials, and also watches the link on behalf of both.
void Stage::link(const Wiring& wiring) const {
  std::set<int> peers;
  const auto join = [&](const std::vector<int>& stages) {
    if (std::ranges::count(stages, index_) > 0) peers.insert(stages.begin(), stages.end());
  };
  for (const auto& [id, wire] : wiring.wires(true))
    join({job_.stage_of(wire.from), job_.stage_of(wire.to)});
  for (const TensorInfo& info : job_.inventory) join(job_.stages_of(info));

  peers.erase(Wiring::driver);
  const std::vector<int> ring = job_.peers_of(index_);
  const int rank = index_ / job_.depth();
  peers.insert(
      {ring[(rank + 1) % job_.replicas], ring[(rank + job_.replicas - 1) % job_.replicas]});

  for (const int peer : peers) {
    const Cluster::Worker& worker = job_.workers[peer];
    if (worker.node != exchange_->id() && worker.place > job_.workers[index_].place) dial(worker);
  }
}

void Stage::dial(const Cluster::Worker& worker) const try {
  if (exchange_->node().connect(worker.address) != worker.node) {
    throw NodeError(
        "from here, {} is another node than it is from the driver; give addresses "
        "that mean the same on every machine",
        worker.address);
  }
  exchange_->watch(worker.node, exchange_->find(job_.stage_address(index_).name));
} catch (const NodeError& error) {
  reply(NodeLost{worker.node, fmt::format("stage {} says: {}", index_, error.what())});
  throw;
}

void Stage::read_chunk(const ReadChunk& request) {
  (download_ ? download_ : copy_)->enqueue([request, self = shared_from_this()] {
    const auto& [reader, item, first, count] = request;
    try {
      self->exchange_->send(reader,
                            Fetched{0, self->snapshot_.read(reader.name, item, first, count)});
    } catch (...) {
      self->exchange_->send(reader, Failure{0, self->index_, current_error(), true});
    }
  });
}

Ready Stage::mark() const { return device().is_cuda() ? Ready(compute_->record()) : std::nullopt; }

void Stage::dispatch(int to, const Address& address, TensorMessage message, const Ready& ready) {
  if (job_.on_two_gpus(index_, to)) {
    const Transfer transfer = transfer_of(message, index_, to);
    caf::anon_send(exchange_->find(job_.port_address(index_).name),
                   Outbound{{}, transfer, address, std::move(message), ready.value()});
  } else if (!ready || (to != Wiring::driver && address.node == exchange_->id())) {
    deliver(*exchange_, address, std::move(message), ready);
  } else {
    const auto work = [=, this](Contents&) {
      download_->wait(*ready);
      Tensors tensors = tensors_in(message);
      for (Tensor& x : tensors) {
        if (x.defined()) x = x.to_host(x.dtype()).requires_grad_(x.requires_grad());
      }
      deliver(*exchange_, address, with_tensors(message, tensors));
    };
    download_->enqueue(task(epoch_of(message), [] { return "reading its results"; }, work));
  }
}

void Stage::drain() const {
  const StreamPtr sums = replica_sum_ ? replica_sum_->stream() : nullptr;
  for (const StreamPtr& stream : {link_, sums, copy_, compute_, download_}) try {
      if (stream) stream->synchronize();
    } catch (const Error&) {
      continue;  // It is of the epoch that ended. A device that has failed will say so again.
    }
}

Stream::Task Stage::task(uint64_t epoch, std::function<std::string()> what,
                         std::function<void(Contents&)> work, bool fatal) {
  return [=, self = shared_from_this(), what = std::move(what), work = std::move(work)] {
    if (epoch < self->oldest_epoch_) return;
    try {
      work(self->contents_);
    } catch (...) {
      self->advance((fatal ? lasting : epoch) + 1);
      self->reply(
          Failure{epoch, self->index_, fmt::format("{}: {}", what(), current_cause(fatal)), fatal});
    }
  };
}

void Stage::expect_current(uint64_t epoch) const {
  if (epoch < oldest_epoch_) throw Error("the pass was called off");
}

void Stage::advance(uint64_t epoch) {
  uint64_t oldest = oldest_epoch_;
  while (oldest < epoch && !oldest_epoch_.compare_exchange_weak(oldest, epoch)) {
  }
}

void Stage::abandon_before(uint64_t epoch) {
  advance(epoch);
  if (replica_sum_) replica_sum_->abort_before(epoch);
  links_.abort_before(epoch);
}

void Stage::fail() {
  reply(Failure{.stage = index_, .cause = current_cause(false), .fatal = true});
  cancel();
}

StageMember::StageMember(caf::actor_config& config, std::shared_ptr<Stage> stage)
    : event_based_actor(config), stage_(std::move(stage)) {
  set_exception_handler([this](std::exception_ptr& error) -> caf::error {
    try {
      std::rethrow_exception(error);
    } catch (...) {
      stage_->fail();
    }
    return caf::exit_reason::unhandled_exception;
  });
}

void StageMember::on_exit() { std::exchange(stage_, nullptr)->cancel(); }

}  // namespace troupe::pipeline
