#include "cluster/serve.hpp"

#include <thread>

#include "troupe/actors/active_jobs.hpp"
#include "troupe/actors/caf/exchange.hpp"
#include "troupe/actors/interrupt.hpp"

namespace troupe {

void serve(Node& node, const std::function<bool()>& goes_on) {
  constexpr std::chrono::milliseconds poll(100);
  for (; goes_on(); std::this_thread::sleep_for(poll)) {
    if (detail::DeferInterrupts::pending() == 0) continue;
    const std::vector<std::string> needed = node.active_jobs().needed_actors();
    if (needed.empty()) return;
    for (const std::string& name : needed) {
      node.exchange().send({node.id(), name}, NodeLeaving{node.id()});
    }
  }
}

}  // namespace troupe
