#include "core/guards.hpp"

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>

namespace troupe {
namespace {

std::atomic<uint64_t> all_moves = 0;

/// Whether `differs(object, noted)` for any object that still exists.
bool any_differs(const auto& notes, const auto& differs) {
  return std::ranges::any_of(notes, [&](const auto& entry) {
    const auto object = entry.second.first.lock();
    return object && differs(*object, entry.second.second);
  });
}

}  // namespace

void Guards::note_identity(std::shared_ptr<void>& token) {
  static std::mutex mutex;  // Several threads may capture from one model.
  const std::scoped_lock lock(mutex);
  if (!token) token = std::make_shared<char>();
  identities_.try_emplace(token.get(), token);
}

// The variable gets a new token, so that other graphs which have read the variable become obsolete.
void Guards::note_assignment(std::shared_ptr<void>& token, const void* present, const void* next) {
  if (next == present) {
    note_identity(token);
    return;
  }
  Assignment assignment{present, next, identities_.erase(token.get()) > 0};
  if (const auto earlier = assignments_.extract(token.get())) {
    assignment = earlier.mapped().second;
    assignment.last = next;
  }
  token = std::make_shared<char>();
  assignments_.try_emplace(token.get(), token, assignment);
}

void Guards::note_switch(const std::shared_ptr<bool>& value) {
  switches_.try_emplace(value.get(), value, Switch{*value, *value});
}

void Guards::note_moves(const std::shared_ptr<const uint64_t>& count) {
  moves_.try_emplace(count.get(), count, *count);
}

void Guards::count_move(uint64_t& count) {
  ++count;
  ++all_moves;
}

void Guards::note_constant(const std::shared_ptr<Storage>& storage) {
  constants_.try_emplace(storage.get(), storage, storage->version());
}

void Guards::undo_switches() {
  for (auto& [address, entry] : switches_) {
    const std::shared_ptr<bool> value = entry.first.lock();
    Switch& noted = entry.second;
    if (!value) continue;
    noted.after = *value;
    if (noted.after != noted.before) *value = noted.before;
  }
}

void Guards::redo_switches() const {
  for (const auto& [address, entry] : switches_) {
    if (entry.second.after == entry.second.before) continue;
    if (const std::shared_ptr<bool> value = entry.first.lock()) *value = entry.second.after;
  }
}

void Guards::forget_temporaries() {
  const auto is_gone = [](const auto& entry) { return entry.second.first.expired(); };
  std::erase_if(identities_, [](const auto& entry) { return entry.second.expired(); });
  assignments_.clear();
  std::erase_if(switches_, is_gone);
  std::erase_if(moves_, is_gone);
}

bool Guards::has_assigned() const {
  return std::ranges::any_of(assignments_,
                             [](const auto& one) { return !one.second.first.expired(); });
}

bool Guards::has_overwritten_what_it_read() const {
  return std::ranges::any_of(assignments_, [](const auto& entry) {
    const auto& [token, assignment] = entry.second;
    return !token.expired() && assignment.was_read && assignment.last != assignment.first;
  });
}

bool Guards::flips_switches() const {
  return any_differs(switches_, [](bool, Switch noted) { return noted.after != noted.before; });
}

bool Guards::switches_match() const {
  return !any_differs(switches_, [](bool value, Switch noted) { return value != noted.before; });
}

bool Guards::has_moved() const {
  const uint64_t now = all_moves;
  if (now == unmoved_at_) return false;
  if (any_differs(moves_, std::not_equal_to())) return true;
  unmoved_at_ = now;
  return false;
}

bool Guards::has_lapsed() const {
  const auto is_changed = [](const Storage& storage, uint64_t version) {
    return storage.version() != version;
  };
  return std::ranges::any_of(identities_, [](const auto& one) { return one.second.expired(); }) ||
         has_moved() || any_differs(constants_, is_changed);
}

}  // namespace troupe
