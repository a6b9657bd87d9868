#include "cluster/redial.hpp"

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace troupe {
namespace {

void rest_for(std::chrono::milliseconds time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
}

}  // namespace

Redial::Redial(Node& node, HostPort address) {
  constexpr std::chrono::milliseconds first_pause(100);
  constexpr std::chrono::milliseconds longest_pause(1000);
  std::promise<NodeId> answered;
  answer_ = answered.get_future().share();
  caller_ = std::jthread([=, &node, address = std::move(address),
                          answered = std::move(answered)](const std::stop_token& stop) mutable {
    for (auto pause = first_pause; !stop.stop_requested();
         pause = std::min(2 * pause, longest_pause)) {
      rest_for(pause, stop);
      try {
        answered.set_value(node.connect(address, stop));
        return;
      } catch (const NodeError&) {
        continue;
      }
    }
  });
}

std::optional<NodeId> Redial::answer() const {
  if (answer_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return std::nullopt;
  return answer_.get();
}

}  // namespace troupe
