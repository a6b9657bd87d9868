#include "troupe/tensor/snapshot_scope.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe {
namespace {

struct Pinned {
  uint64_t scope = 0;
  Tensor view;
  Tensor copy;  // Undefined until another thread has changed the view's memory.
};

/// The pins of all open scopes. Whoever copies a pinned view holds the mutex, so writers wait.
struct PinTable {
  using Key = std::pair<const Storage*, const Pin*>;

  static PinTable& get() {
    static auto* const table = new PinTable;  // Static tensors may end after it would.
    return *table;
  }

  void remove(std::map<Key, Pinned>::iterator entry) {
    entry->second.view.storage()->count_pins(-1);
    entries.erase(entry);
  }

  std::mutex mutex;
  std::map<Key, Pinned> entries;
};

/// Turns pinning off on the calling thread, for the handles that pinning itself needs.
class [[nodiscard]] Unpinned {
 public:
  explicit Unpinned(const SnapshotScope*& open)
      : open_(&open), scope_(std::exchange(open, nullptr)) {}
  Unpinned(const Unpinned&) = delete;
  Unpinned& operator=(const Unpinned&) = delete;
  ~Unpinned() { *open_ = scope_; }

 private:
  const SnapshotScope** open_;
  const SnapshotScope* scope_;
};

/// On streams without a thread, since a job of any other might need the table's mutex.
Tensor copy_to_host(const Tensor& view) {
  const UseStream host(default_stream());
  const UseStream device(default_stream(view.device()));
  return view.device().is_cpu() ? view.clone() : view.to_host(view.dtype());
}

}  // namespace

/// Shared by a handle and its copies. It leaves the table with the last of them, or with its scope.
struct Pin {
  Pin(const Storage* storage, uint64_t scope) : key(storage, this), scope(scope) {}
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

  ~Pin() {
    PinTable& table = PinTable::get();
    const std::scoped_lock lock(table.mutex);
    if (const auto entry = table.entries.find(key); entry != table.entries.end()) {
      table.remove(entry);
    }
  }

  PinTable::Key key;
  uint64_t scope;
};

SnapshotScope::SnapshotScope(const Tensors& own)
    : outer_(std::exchange(open_, this)), id_(Storage::next_serial()) {
  for (const Tensor& x : own) own_.push_back(x.storage().get());
  std::ranges::sort(own_);
}

SnapshotScope::~SnapshotScope() {
  open_ = outer_;
  if (!has_pinned_) return;
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  for (auto next = table.entries.begin(); next != table.entries.end();) {
    if (const auto entry = next++; entry->second.scope == id_) table.remove(entry);
  }
}

std::shared_ptr<const Pin> SnapshotScope::pin(const Tensor& x,
                                              const std::shared_ptr<const Pin>& inherited) const {
  Storage* storage = x.storage().get();
  if (inherited && inherited->scope == id_ && inherited->key.first == storage) return inherited;
  if (storage->serial() > id_ || std::ranges::binary_search(own_, storage) || is_capturing()) {
    return nullptr;
  }
  const Unpinned unpinned(open_);
  auto made = std::make_shared<const Pin>(storage, id_);
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  table.entries.emplace(made->key, Pinned{id_, x.detach()});
  storage->count_pins(1);
  has_pinned_ = true;
  return made;
}

Tensor SnapshotScope::snapshot(const Tensor& x) {
  if (open_ == nullptr || !x.pin_ || x.pin_->scope != open_->id_) return {};
  const Unpinned unpinned(open_);
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  const Pinned& pinned = table.entries.at(x.pin_->key);
  const bool has_moved = x.raw_data() != pinned.view.raw_data() || x.shape() != pinned.view.shape();
  if (has_moved) return {};
  return pinned.copy.defined() ? pinned.copy : copy_to_host(pinned.view);
}

void SnapshotScope::catch_up() {
  if (open_ == nullptr || !open_->has_pinned_) return;
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  for (auto& [key, pinned] : table.entries) {
    if (pinned.scope == open_->id_) pinned.copy = Tensor();
  }
}

void SnapshotScope::before_write(const Storage& storage) {
  if (!storage.is_pinned() || is_capturing()) return;
  const uint64_t writer = open_ == nullptr ? 0 : open_->id_;
  const Unpinned unpinned(open_);
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  for (auto entry = table.entries.lower_bound({&storage, nullptr});
       entry != table.entries.end() && entry->first.first == &storage; ++entry) {
    Pinned& pinned = entry->second;
    if (pinned.scope == writer) {
      pinned.copy = Tensor();
    } else if (!pinned.copy.defined()) {
      pinned.copy = copy_to_host(pinned.view);
    }
  }
}

}  // namespace troupe
