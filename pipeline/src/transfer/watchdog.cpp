#include "transfer/watchdog.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include <fmt/format.h>

namespace troupe::pipeline {
namespace {

/// Becomes true when `event` completes.
std::shared_ptr<const std::atomic<bool>> completion_of(const std::optional<Event>& event) {
  const auto flag = std::make_shared<std::atomic<bool>>(!event);
  if (event) event->then([flag](const std::exception_ptr&) { *flag = true; });
  return flag;
}

}  // namespace

void Watchdog::add(uint64_t epoch, const Exchange& exchange) {
  Open open{exchange.peers, exchange.bytes, completion_of(exchange.ready),
            completion_of(exchange.done)};
  const std::scoped_lock lock(mutex_);
  if (epoch >= oldest_epoch_) open_.push_back(std::move(open));
}

void Watchdog::catch_up() {
  for (; !open_.empty(); open_.pop_front()) {
    const Open& first = open_.front();
    if (!*first.is_ready) return;
    if (!std::exchange(has_started_, true)) {
      for (const int peer : first.peers) ++counts_[peer].started;
    }
    if (!*first.is_done) return;
    has_started_ = false;
    since_.reset();
  }
}

std::map<int, uint64_t> Watchdog::take_news() {
  const std::scoped_lock lock(mutex_);
  catch_up();
  std::map<int, uint64_t> news;
  for (auto& [peer, counts] : counts_) {
    if (std::exchange(counts.told, counts.started) != counts.started) news[peer] = counts.started;
  }
  return news;
}

void Watchdog::hear(int peer, uint64_t started) {
  const std::scoped_lock lock(mutex_);
  counts_[peer].heard = started;
}

std::optional<Watchdog::Stall> Watchdog::find_stall(double now) {
  const std::scoped_lock lock(mutex_);
  catch_up();
  if (!has_started_) return {};
  const Open& first = open_.front();
  const auto is_behind = [&](int peer) { return counts_[peer].heard < counts_[peer].started; };
  if (std::ranges::any_of(first.peers, is_behind)) return {};
  if (!since_) since_ = now;

  constexpr double slowest_bytes_per_second = 1e7;
  const int peer = first.peers.front();
  // The first exchange also sets up the communicator.
  const double limit = patience_ * (counts_[peer].started == 1 ? 12 : 3) +
                       static_cast<double>(first.bytes) / slowest_bytes_per_second;
  if (now - *since_ <= limit) return {};
  since_ = std::numeric_limits<double>::infinity();
  return Stall{peer, fmt::format("a transfer of {} bytes between their GPUs has not finished in "
                                 "{:.0f} s; NCCL_DEBUG=WARN may show why",
                                 first.bytes, limit)};
}

void Watchdog::forget_before(uint64_t epoch) {
  const std::scoped_lock lock(mutex_);
  oldest_epoch_ = std::max(oldest_epoch_, epoch);
  open_.clear();
  has_started_ = false;
  since_.reset();
  counts_.clear();
}

}  // namespace troupe::pipeline
