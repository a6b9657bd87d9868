#include "stage/stage.hpp"

#include <set>

#include "protocol/exit_reason.hpp"
#include "troupe/actors/links.hpp"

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

int thread_count(const Node& node, const Job& job, int stage) {
  return job.threads > 0 ? job.threads : node.stage_threads(job.mesh.stages_on_host(stage));
}

}  // namespace

Stage::Stage(Exchange& exchange, Job job, int index)
    : exchange_(&exchange),
      job_(std::move(job)),
      index_(index),
      compute_(exchange.node().new_stream(thread_count(exchange.node(), job_, index), device())),
      router_(exchange, job_, index, compute_,
              [this](uint64_t epoch, const std::string& what, std::function<void()> work) {
                return task(
                    epoch, [what] { return what; },
                    [work = std::move(work)](Contents&) { work(); });
              }),
      profiler_(std::make_shared<Profiler>(exchange.node().links().traffic(), device())),
      replica_sum_(job_.mesh.replicas > 1 ? std::make_unique<ReplicaSum>(*this) : nullptr) {}

// The node may now be idle for long, so it does not hold on to the job's memory.
Stage::~Stage() {
  replica_sum_.reset();
  snapshot_.take(0, {}, {});
  contents_ = {};
  try {
    release_cached_memory(device());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The device has failed, which the stage has reported.
  }
  reply(Stopped{job_.epoch, index_});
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
  if (device().is_cuda() && job_.precision == Precision::bf16) {
    contents_.rounded_weights.emplace(contents_.weights->parameters(), compute_);
  }
  contents_.state.emplace(job_, *contents_.weights, device());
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
  const Mesh& mesh = job_.mesh;
  const int next = mesh.replica_of(index_) + 1;
  for (const int neighbour : {next, next + mesh.replicas - 2}) {
    peers.insert(mesh.stage_at(neighbour % mesh.replicas, mesh.position_of(index_)));
  }
  for (const int replica : mesh.replicas_of(index_)) {
    if (mesh.links_gpus(index_, replica)) peers.insert(replica);  // For the watchdog's counts.
  }
  for (const int peer : peers) {
    const Cluster::Worker& worker = mesh.workers[peer];
    if (worker.node != exchange_->id() && worker.place > mesh.workers[index_].place) dial(worker);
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
  reply(PeerLost{job_.epoch, index_, worker.node, error.what()});
  throw;
}

void Stage::read_chunk(const ReadChunk& request) {
  const auto work = [this, request](Contents&) {
    reply(Chunk{request.snapshot, request.number, snapshot_.read(request)});
  };
  router_.download_stream()->enqueue(task(lasting, [] { return "reading its state"; }, work, true));
}

void Stage::write_shard(const WriteShard& request) {
  const auto report = [this, request](ShardWritten answer) {
    answer.snapshot = request.snapshot;
    answer.stage = index_;
    reply(std::move(answer));
  };
  const auto work = [this, request, report](Contents&) {
    snapshot_.write(request, report, [this] { expect_current(lasting); });
  };
  exchange_->node()
      .new_stream(1, device())
      ->enqueue(task(lasting, [] { return "writing its shard"; }, work, true));
}

void Stage::drain() const {
  const StreamPtr sums = replica_sum_ ? replica_sum_->stream() : nullptr;
  for (const StreamPtr& stream :
       {router_.link_stream(), sums, router_.copy_stream(), compute_, router_.download_stream()})
    try {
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
      self->reply(Failure{fatal ? self->job_.epoch : epoch, self->index_,
                          fmt::format("{}: {}", what(), current_cause(fatal)), fatal});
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
  router_.abort_before(epoch);
}

StageMember::StageMember(caf::actor_config& config, std::shared_ptr<Stage> stage)
    : event_based_actor(config), stage_(std::move(stage)) {
  set_exception_handler([](std::exception_ptr& error) {
    try {
      std::rethrow_exception(error);
    } catch (...) {
      return exit_reason_for(current_cause(false));
    }
  });
}

void StageMember::on_exit() { std::exchange(stage_, nullptr)->cancel(); }

}  // namespace troupe::pipeline
