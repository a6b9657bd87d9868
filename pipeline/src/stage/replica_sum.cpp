#include "stage/replica_sum.hpp"

#include <algorithm>

#include "stage/stage.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {
namespace {

/// What the replicas tell each other once the sums are done.
struct Remainder {
  std::vector<uint8_t> had_gradient;
  std::vector<Tensors> reports;  ///< By module.
  TROUPE_FIELDS(had_gradient, reports)
};

}  // namespace

ReplicaSum::ReplicaSum(Stage& stage)
    : stage_(&stage),
      collective_(
          make_collective(stage.exchange(), stage.job(), stage.index(), stage.router().links())),
      stream_(collective_->uses_communicator()
                  ? stage.router().link_stream()
                  : stage.exchange().node().new_stream(1, stage.device())) {}

void ReplicaSum::attach(const StageWeights& weights,
                        const std::map<int, const BuiltLayer*>& layers) {
  const std::map<int, Tensors> by_layer = weights.trained_by_layer();
  parameters_.assign(by_layer.rbegin(), by_layer.rend());
  for (const auto& [index, layer] : layers) {
    std::ranges::copy(layer->module().modules(), std::back_inserter(modules_));
  }
}

void ReplicaSum::finished(uint64_t epoch, int layer) {
  finished_.insert(layer);
  while (sent_ < parameters_.size() && finished_.contains(parameters_[sent_].first)) {
    send_next(epoch);
  }
}

void ReplicaSum::send_layers(uint64_t epoch) {
  while (sent_ < parameters_.size() && parameters_[sent_].first >= 0) send_next(epoch);
}

void ReplicaSum::queue(uint64_t epoch, Stream::Task task) const {
  if (collective_->uses_communicator()) {
    stage_->router().queue_sum(epoch, std::move(task));
  } else {
    stream_->enqueue(std::move(task));
  }
}

// A parameter may have had no part in this replica's microbatches.
void ReplicaSum::send_next(uint64_t epoch) {
  Tensors gradients;
  for (const Tensor& parameter : parameters_[sent_++].second) {
    had_gradient_.push_back(parameter.grad().defined() ? 1 : 0);
    if (!parameter.grad().defined()) parameter.set_grad(zeros_like(parameter.detach()));
    gradients.push_back(parameter.grad());
  }
  const auto work = [this, epoch, gradients, ready = stage_->router().mark()](Stage::Contents&) {
    if (ready) stream_->wait(*ready);
    stage_->profiler().time({.kind = Activity::Kind::replica_sum, .from_stage = stage_->index()},
                            [&] { collective_->all_reduce(epoch, gradients); });
  };
  queue(epoch, stage_->task(epoch, [] { return "summing the replicas' gradients"; }, work));
}

void ReplicaSum::complete(uint64_t epoch, nn::Observations& observations) {
  while (sent_ < parameters_.size()) send_next(epoch);
  // The router may still hold the sums back. A last task tells when it has run, or been dropped.
  const Event has_run;
  queue(epoch,
        [on_end = std::shared_ptr<void>(nullptr, [has_run](void*) { has_run.complete(); })] {});
  has_run.wait();
  stream_->synchronize();
  stage_->expect_current(epoch);

  Remainder own{had_gradient_};
  for (nn::Module* module : modules_) own.reports.push_back(observations.of(*module));
  std::vector<Remainder> all;
  for (const Parcel& parcel : collective_->all_gather(epoch, encode(own))) {
    all.push_back(decode<Remainder>(parcel));
  }

  observations.clear();
  for (const Remainder& replica : all) {
    for (size_t i = 0; i < modules_.size(); ++i) {
      for (const Tensor& report : replica.reports.at(i)) {
        observations.of(*modules_[i]).push_back(report.to(stage_->device()));
      }
    }
  }
  // The optimizer passes over a parameter that no replica has used, as it does in one pipeline.
  for (size_t i = 0; const auto& [layer, parameters] : parameters_) {
    for (const Tensor& parameter : parameters) {
      const auto used = [&](const Remainder& replica) { return replica.had_gradient.at(i) != 0; };
      if (std::ranges::none_of(all, used)) parameter.set_grad({});
      ++i;
    }
  }
  start_over();
}

void ReplicaSum::start_over() {
  finished_.clear();
  sent_ = 0;
  had_gradient_.clear();
}

}  // namespace troupe::pipeline
