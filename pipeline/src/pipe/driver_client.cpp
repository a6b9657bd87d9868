#include "pipe/driver_client.hpp"

#include <cstdio>
#include <random>

#include <caf/after.hpp>

#include "partition/stage_weights.hpp"
#include "pipe/survey_cluster.hpp"
#include "protocol/exit_reason.hpp"

namespace troupe::pipeline {
namespace {

using troupe::detail::DeferInterrupts;

/// Part of the key of each weight in the nodes' caches. Raise it when a stage would hold other
/// bytes for the same source, as after a change to `quantize`.
constexpr uint64_t cache_version = 1;

void print_event(const PipeEvent& event) {
  if (event.kind == PipeEvent::Kind::checkpoint || event.kind == PipeEvent::Kind::weights) return;
  std::fputs((printable(event.text) + "\n").c_str(), stderr);
}

DriverSettings settings_for(Cluster& cluster, const PipeOptions& options) {
  if (options.steps_taken < 0) {
    throw InputError("a pipe cannot have taken {} steps", options.steps_taken);
  }
  cluster.set_in_service(cluster.workers());
  const ClusterOptions& nodes = cluster.options();
  DriverSettings settings{.places = cluster.places(),
                          .in_service = cluster.workers(),
                          .replicas = nodes.replicas,
                          .patience = std::chrono::duration<double>(nodes.node.patience).count(),
                          .recovery = options.recovery,
                          .folder = options.checkpoints.folder,
                          .checkpoint_every = options.checkpoints.every,
                          .steps = options.steps_taken,
                          .is_elastic = !nodes.nodes_file.empty(),
                          .free_bytes = available_memory()};
  if (!settings.folder.empty()) settings.absolute_folder = absolute(settings.folder);
  if (nodes.in_process && nodes.nodes.empty()) settings.recovery.attempts = 0;
  check_cluster(cluster, options.devices);
  return settings;
}

std::string kind_of(const Devices& devices) {
  if (devices.is_mixed()) return "mixed";
  return devices.is_cuda() ? "cuda" : "cpu";
}

}  // namespace

DriverClient::DriverClient(Cluster& cluster, const ModelSpec& model, const PipeOptions& options)
    : cluster_(&cluster),
      spec_(model, model.make(), options, cluster.options().threads),
      settings_(settings_for(cluster, options)),
      on_event_(options.on_event ? options.on_event : print_event),
      on_replay_(options.on_replay),
      source_(options.checkpoints.source, options.weights, spec_.job.inventory),
      store_(options.checkpoints, spec_.job, source_,
             {options.microbatches, settings_.replicas, std::string(to_string(options.precision)),
              kind_of(options.devices)}),
      self_(cluster.node().exchange().system()),
      steps_(options.steps_taken) {}

void DriverClient::start() {
  const std::optional<int64_t> resumed = store_.resume(on_event_);
  settings_.source = source_.weights();
  settings_.sourced = source_.sourced();
  settings_.resumes = resumed.has_value();
  settings_.steps = steps_ = resumed.value_or(steps_);
  name_state();
  driver_ = spawn_driver(*cluster_, spec_, store_, settings_, caf::actor_cast<caf::actor>(self_));
  self_->monitor(driver_);
  perform(AwaitStages{});

  if (settings_.folder.empty()) return;
  store_.record_start();
  interrupts_.emplace();
  if (steps_ > settings_.steps) {
    tell(LoaderChanged{store_.attach()});
    checkpoint();
    on_event_({PipeEvent::Kind::resume, steps_,
               fmt::format("resuming from step {}, which the nodes have kept", steps_)});
  } else if (resumed) {
    const std::string path = checkpoint_path(settings_.folder, steps_);
    on_event_({PipeEvent::Kind::resume, steps_, "resuming from " + path});
  } else if (store_.resumes()) {
    on_event_(
        {PipeEvent::Kind::warning, steps_,
         settings_.folder.string() + " has no checkpoint, so the run begins at its first step"});
  }
}

// Running nodes know frozen weights by their checksums, from one job to the next. Any other weight
// that the pipe was given has an origin that only this pipe uses.
void DriverClient::name_state() {
  std::random_device random;
  const uint64_t own = std::uniform_int_distribution<uint64_t>(1)(random);
  const bool is_remote = !cluster_->options().nodes.empty();
  if (is_remote) source_.check_frozen();
  for (int tensor = 0; const TensorInfo& info : spec_.job.inventory) {
    const std::string& name = info.owner.name;
    const bool is_given = settings_.resumes ? source_.frozen().contains(name) : info.given;
    uint64_t& origin = settings_.source_origins.emplace_back(is_given ? own : Version::from_seed);
    if (is_given && is_remote && is_frozen(info)) {
      const DType stored = source_.weights()->at(name).dtype;
      origin =
          random_key(cache_version, fmt::format("{} {} {} {} {} {}", name, source_.checksum(name),
                                                stored, info.shape, info.dtype, info.held));
      settings_.cacheable.push_back({origin, tensor});
    }
    ++tensor;
  }
  const RunRecord record = is_remote ? store_.identify_run(own) : RunRecord{own};
  settings_.run = record.run;
  settings_.start = record.starts;
  settings_.may_attach = settings_.run != own;
  if (!is_remote && !settings_.folder.empty()) RunRecord::remove(settings_.folder);
}

DriverClient::~DriverClient() {
  if (!driver_) return;
  try {
    call({.close = true});
  } catch (const std::exception& error) {
    const PipeEvent warning{PipeEvent::Kind::warning, steps_, error.what()};
    try {
      on_event_(warning);
    } catch (...) {
      print_event(warning);
    }
  } catch (...) {
    print_event({PipeEvent::Kind::warning, steps_, current_error()});
  }
  self_->send_exit(driver_, caf::exit_reason::user_shutdown);
  self_->wait_for(driver_);
  cluster_->set_in_service(cluster_->workers());
}

// The driver goes on with a call even if a callback throws, so that error waits for the reply.
Outcome DriverClient::call(Call call) {
  constexpr std::chrono::milliseconds signal_poll(50);
  if (is_in_call_) throw Error("the pipe cannot be used from its own callbacks or weights");
  current_stream()->synchronize();
  tell(std::move(call));
  is_in_call_ = true;
  std::optional<Reply> reply;
  std::exception_ptr error;
  int signal = 0;
  while (!reply && crash_.empty()) {
    std::optional<Notice> notice;
    self_->receive([&](ToCaller& message) { notice = std::move(message.notice); },
                   [&](const caf::down_msg& down) {
                     crash_ = "the pipe's driver has ended: " + failure_in(down.reason);
                   },
                   caf::after(signal_poll) >> [] {});
    if (notice && std::holds_alternative<Reply>(*notice)) {
      reply = std::get<Reply>(*std::move(notice));
      continue;
    }
    try {
      if (notice) serve(*notice);
    } catch (...) {
      if (!error) error = std::current_exception();
    }
    if (!interrupts_ || signal != 0) continue;
    signal = DeferInterrupts::pending();
    if (signal != 0) tell(Signalled{signal});
  }
  is_in_call_ = false;
  if (!reply) throw Error(crash_);
  steps_ = reply->steps;
  if (reply->is_interrupted) DeferInterrupts::take();
  if (reply->outcome.error) error = reply->outcome.error;
  if (error) std::rethrow_exception(error);
  return std::move(reply->outcome);
}

void DriverClient::serve(Notice& notice) {
  std::visit(Overloaded{[](const Reply&) {}, [&](Deployed& layout) { layout_ = std::move(layout); },
                        [&](const InService& nodes) { cluster_->set_in_service(nodes.workers); },
                        [&](const PipeEvent& event) { on_event_(event); },
                        [&](const StepResult& replayed) {
                          if (on_replay_) on_replay_(replayed);
                        },
                        [&](const ReadBatch& wanted) {
                          read(wanted.id, [&](ReadDone& done) {
                            const auto [input, target] = read_batch_(wanted.step);
                            done.batch = {detached(input, false), detached(target, false)};
                          });
                        },
                        [&](const ReadWeight& wanted) {
                          read(wanted.id,
                               [&](ReadDone& done) { done.tensor = read_piece(wanted); });
                        }},
             notice);
}

Tensor DriverClient::read_piece(const ReadWeight& wanted) {
  const LazyTensor& weight = wanted.weights->at(wanted.name);
  const int64_t first = wanted.first_row;
  const RowReader rows = first == 0 ? open_rows(weight, wanted.name) : std::exchange(rows_, {});
  const int64_t count = piece_rows(weight.shape, weight.dtype, first);
  if (first + count < row_count(weight.shape)) rows_ = rows;
  return rows(first, count).detach().to(Device{});
}

void DriverClient::read(uint64_t id, const std::function<void(ReadDone&)>& fill) {
  ReadDone done{id};
  try {
    fill(done);
    current_stream()->synchronize();
  } catch (...) {
    done.error = std::current_exception();
  }
  tell(std::move(done));
}

// The stages' graphs begin afresh, so the caller's autograd history stays here.
Outcome DriverClient::run(RunBatch batch) {
  if (const int signal = interrupts_ ? DeferInterrupts::take() : 0) {
    call({.checkpoint = true, .signal = signal});
  }
  batch.input = detached(batch.input, batch.ticket != 0);
  batch.target = detached(batch.target, false);
  return perform(std::move(batch));
}

void DriverClient::load(Weights weights, bool can_be_reread) {
  std::erase_if(weights, [&](const auto& named) { return !spec_.positions.contains(named.first); });
  int64_t kept_bytes = 0;
  for (const auto& [name, tensor] : weights) {
    if (!can_be_reread) kept_bytes += tensor.shape.product() * size_of(tensor.dtype);
  }
  for (auto& [name, tensor] : weights) {
    if (!can_repeat_load(kept_bytes)) break;
    tensor = can_be_reread ? pinned(name, tensor) : LazyTensor::of(host_copy(tensor.read()));
  }
  LoadState load{.kept_bytes = kept_bytes, .is_repeatable = can_repeat_load(kept_bytes)};
  for (const auto& [name, tensor] : weights) {
    load.items.push_back({name, "", tensor.dtype, tensor.shape});
  }
  load.weights = std::make_shared<const Weights>(std::move(weights));
  perform(load.items.empty() ? Operation(AwaitStages{}) : std::move(load));
}

bool DriverClient::can_repeat_load(int64_t kept_bytes) const {
  return settings_.recovery.attempts > 0 && kept_bytes <= settings_.recovery.replay_bytes;
}

void DriverClient::checkpoint() {
  if (settings_.folder.empty()) {
    throw Error("checkpoint: the pipe's options name no folder for checkpoints");
  }
  call({.checkpoint = true});
}

void DriverClient::with_loader(const Loader& loader, bool has_steps_left, BatchReader read,
                               const std::function<void()>& fit) {
  const bool has_folder = !settings_.folder.empty();
  const Facts identity = has_folder ? loader.identity() : Facts();
  store_.check_loader(identity, has_steps_left);
  tell(LoaderChanged{identity});
  const auto restore = [this, outer = std::exchange(read_batch_, std::move(read))] {
    tell(LoaderChanged{});
    read_batch_ = outer;
  };
  try {
    fit();
    call(has_folder ? Call{.checkpoint = true} : Call{AwaitStages{}});
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

}  // namespace troupe::pipeline
