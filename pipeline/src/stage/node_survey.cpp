#include "stage/node_survey.hpp"

#include <future>

#include <caf/scoped_actor.hpp>

#include "profile/profiler.hpp"
#include "store/state_transfer.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/matmul.hpp"
#include "troupe/tensor/plugin.hpp"

namespace troupe::pipeline {
namespace {

double seconds_per_product(int64_t size, Device device, int trials) {
  const Tensor x = ones({size, size}, device);
  double best = INFINITY;
  for (int trial = 0; trial < trials; ++trial) {
    const double start = clock_time();
    matmul(x, x);
    current_stream(device)->synchronize();
    best = std::min(best, clock_time() - start);
  }
  return best;
}

/// A GPU shows its speed only on a product that takes much longer than its launch.
double measure_flops(Device device) {
  int64_t size = device.is_cpu() ? 384 : 64;
  double seconds = seconds_per_product(size, device, device.is_cpu() ? 12 : 3);
  while (device.is_cuda() && seconds < 1e-3 && size < 4096) {
    seconds = seconds_per_product(size *= 2, device, 3);
  }
  return 2 * std::pow(static_cast<double>(size), 3) / seconds;
}

/// Sends ever larger payloads, so that TCP has time to speed up, until one takes long enough to
/// tell. Nothing if the link fails, which is for the stages to report.
std::optional<LinkSpeed> measure_link(Node& node, const Cluster::Worker& neighbour) try {
  ensure_link(node, neighbour);
  Exchange& exchange = node.exchange();
  const caf::scoped_actor self(exchange.system());
  const auto handle = caf::actor_cast<caf::actor>(self);
  const Address own = exchange.enroll(fmt::format("link-test/{}", handle.id()), handle);
  exchange.watch(neighbour.node, handle);
  const auto round_trip = [&](int64_t bytes) {
    EchoRequest request{own, zeros({bytes}, DType::u8)};
    const double start = clock_time();
    exchange.send({neighbour.node, host_name}, std::move(request));
    self->receive([](const EchoReply&) {},
                  [](const NodeLost& lost) { throw NodeError(lost.cause); },
                  [](const caf::exit_msg&) { throw NodeError("the node is ending"); });
    return clock_time() - start;
  };

  const double empty = std::min({round_trip(0), round_trip(0), round_trip(0)});
  LinkSpeed link{empty / 2, 0};
  double extra = 0;
  for (int64_t bytes = 16 << 10; bytes <= 4 << 20 && extra < 0.1 + 2 * empty; bytes *= 4) {
    extra = round_trip(bytes) - empty;
    // A short time is mostly noise, and must not count as a fast link.
    link.bandwidth =
        std::max(link.bandwidth, static_cast<double>(bytes) / std::max(extra, empty / 2 + 1e-3));
  }
  return link;
} catch (const Error&) {
  return std::nullopt;
}

// A launcher may show each node only its own GPU, so only UUIDs tell whether two have the same.
Device choose_device(const Survey& survey) {
  if (survey.fallback == Survey::Fallback::error) return survey.device;
  const bool needs_gpu = survey.fallback == Survey::Fallback::shared_gpu;
  const int count = needs_gpu ? cuda_plugin().device_count() : Devices::automatic().local_stages();
  const auto gpu = [&](int skipped) {
    return Device{Device::Kind::cuda, (survey.device.index + skipped) % count};
  };
  for (int i = 0; i < count; ++i) {
    if (std::ranges::count(survey.taken_gpus, backend(gpu(i)).info().uuid) == 0) return gpu(i);
  }
  return needs_gpu ? gpu(0) : Device{};
}

}  // namespace

Surveyed answer(const Survey& survey, Node& node, bool is_idle) {
  Surveyed reply{.epoch = survey.epoch, .stage = survey.stage, .device = choose_device(survey)};
  const DeviceInfo info = backend(reply.device).info();
  reply.gpu = reply.device.is_cuda() ? info.uuid : "";
  reply.link_domain = info.link_domain;
  if (info.free_bytes > 0 || reply.device.is_cuda()) reply.free_bytes = info.free_bytes;
  if (const int64_t free = available_memory(); free > 0) reply.host_bytes = free;
  if (is_idle) reply.kept_bytes = memory_stats().in_use;
  try {
    if (survey.times_products) reply.flops = measure_flops(reply.device);
  } catch (const OutOfMemory&) {
    reply.free_bytes = 0;  // Not even the test's matrices fit.
  }
  if (survey.neighbour) reply.link = measure_link(node, *survey.neighbour);
  return reply;
}

Probed answer(const Probe& probe, Node& node, bool is_busy) {
  std::vector<std::future<NodeId>> dials;
  Probed reply{.id = probe.id, .busy = is_busy};
  for (const Cluster::Worker& target : probe.targets) {
    constexpr auto any_policy = std::launch::async | std::launch::deferred;
    dials.push_back(std::async(any_policy, [&] { return node.connect(target.address); }));
  }
  for (std::future<NodeId>& dial : dials) try {
      reply.reached.push_back(dial.get());
    } catch (const NodeError&) {
      continue;
    }
  return reply;
}

}  // namespace troupe::pipeline
