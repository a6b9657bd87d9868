#pragma once

#include <thread>

#include "hub/http.hpp"
#include "troupe/lm/hub.hpp"

namespace troupe::lm {

/// Paces the attempts at one task.
class Retries {
 public:
  explicit Retries(const Hub& hub) : hub_(&hub) {}

  /// Waits for as long as the server asked, or else longer each time. Returns false, at once, if it
  /// is time to give up. Only failures with no `progress` between them count toward that.
  bool wait_after(const TransferError& error, int64_t progress) {
    using std::chrono::milliseconds;
    constexpr int most_failures = 5;
    constexpr std::chrono::minutes longest_wait{10};
    failures_ = progress > std::exchange(progress_, progress) ? 0 : failures_ + 1;
    const auto* transient = dynamic_cast<const TransientError*>(&error);
    const auto asked = transient != nullptr ? transient->retry_after() : std::chrono::seconds();
    if (failures_ == most_failures || asked > longest_wait) return false;
    const auto wait = std::max<milliseconds>(asked, milliseconds(250 * failures_ * failures_));
    if (wait >= std::chrono::seconds(1) && hub_->on_notice) {
      hub_->on_notice(fmt::format("{}; trying again in {} s", error.what(), wait.count() / 1000));
    }
    std::this_thread::sleep_for(wait);
    return true;
  }

 private:
  const Hub* hub_;
  int failures_ = 0;
  int64_t progress_ = 0;
};

}  // namespace troupe::lm
