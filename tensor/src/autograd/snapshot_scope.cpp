#include "troupe/tensor/snapshot_scope.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <random>
#include <ranges>

#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe {
namespace {

struct Pinned {
  uint64_t task = 0;  // The task's serial number.
  Tensor view;
  Tensor copy;  // Undefined until a writer outside the task has changed the view's memory.
  bool has_awaitable_change = false;
};

/// The pins of all tasks. A thread holds the mutex while it copies a pinned view, so writers wait.
struct PinTable {
  using Key = std::pair<const Storage*, const Pin*>;
  using Entries = std::map<Key, Pinned>;

  static PinTable& get() {
    static auto* const table = new PinTable;  // Never destroyed: static tensors may still need it.
    return *table;
  }

  std::ranges::subrange<Entries::iterator> of(const Storage& storage) {
    const auto first = entries.lower_bound({&storage, nullptr});
    const auto is_another = [&](const auto& entry) { return entry.first.first != &storage; };
    return {first, std::find_if(first, entries.end(), is_another)};
  }

  void remove(Entries::iterator entry) {
    entry->second.view.storage()->count_pins(-1);
    entries.erase(entry);
  }

  void remove_own(std::ranges::subrange<Entries::iterator> among, uint64_t task) {
    for (auto next = among.begin(); next != among.end();) {
      if (const auto entry = next++; entry->second.task == task) remove(entry);
    }
  }

  std::mutex mutex;
  Entries entries;
};

uint64_t key_of(uint64_t serial) {
  static const uint64_t process = uint64_t{std::random_device()()} << 32;
  return process ^ serial;
}

Snapshots* current_task() {
  const SnapshotScope* scope = SnapshotScope::current();
  return scope == nullptr ? nullptr : scope->task().get();
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.offset() == b.offset() && a.dtype() == b.dtype() && a.shape() == b.shape() &&
         a.strides() == b.strides();
}

/// Copies on the default streams, which have no thread: a task on a threaded stream might be
/// waiting for the table's mutex.
Tensor copy_to_host(const Tensor& view) {
  const SnapshotScope unpinned(nullptr, {});
  const UseStream host(default_stream());
  const UseStream device(default_stream(view.device()));
  return view.device().is_cpu() ? view.clone() : view.to_host(view.dtype());
}

}  // namespace

/// Shared by a handle and its copies. Its entry leaves the table when the last of these handles is
/// destroyed, or when its task ends.
struct Pin {
  Pin(const Storage* storage, uint64_t task) : key(storage, this), task(task) {}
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
  uint64_t task;
};

Snapshots::Snapshots(const Tensors& own) : serial_(Storage::next_serial()) {
  for (const Tensor& x : own) own_.push_back(x.storage().get());
  std::ranges::sort(own_);
}

Snapshots::~Snapshots() {
  if (!has_pinned_) return;
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  table.remove_own(table.entries, serial_);
}

uint64_t Snapshots::key() const { return key_of(serial_); }

std::shared_ptr<const Pin> Snapshots::pin(const Tensor& x,
                                          const std::shared_ptr<const Pin>& inherited) {
  if (inherited && inherited->task == serial_) return inherited;
  Storage* storage = x.storage().get();
  if (storage->serial() > serial_ || std::ranges::binary_search(own_, storage) || is_capturing()) {
    return nullptr;
  }
  const SnapshotScope unpinned(nullptr, {});
  auto made = std::make_shared<const Pin>(storage, serial_);
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  table.entries.emplace(made->key, Pinned{serial_, x.detach()});
  storage->count_pins(1);
  has_pinned_ = true;
  return made;
}

Tensor Snapshots::of(const Tensor& x) {
  const Snapshots* task = current_task();
  if (task == nullptr || !x.pin_ || x.pin_->task != task->serial_) return {};
  const SnapshotScope unpinned(nullptr, {});
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  const auto entry = table.entries.find(x.pin_->key);
  if (entry == table.entries.end()) return {};
  const Pinned& pinned = entry->second;
  return copy_to_host(pinned.copy.defined() ? pinned.copy : pinned.view);
}

void Snapshots::catch_up() {
  const Snapshots* task = current_task();
  if (task == nullptr || !task->has_pinned_) return;
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  for (auto& [key, pinned] : table.entries) {
    if (pinned.task == task->serial_ && std::exchange(pinned.has_awaitable_change, false)) {
      pinned.copy = Tensor();
    }
  }
}

void Snapshots::before_write(const Storage& storage) {
  static thread_local const uint64_t first_write = Storage::next_serial();
  if (!storage.is_pinned() || is_capturing()) return;
  const SnapshotScope* writer = SnapshotScope::current();
  const auto is_part_of = [&](uint64_t task) {
    if (writer == nullptr) return first_write > task;
    return writer->task() && writer->task()->serial_ == task;
  };

  const SnapshotScope unpinned(nullptr, {});
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  std::vector<const Pinned*> copied;  // Many handles may be one view, as in a recurrent network.
  for (auto& [key, pinned] : table.of(storage)) {
    if (is_part_of(pinned.task)) {
      pinned.copy = Tensor();
      continue;
    }
    pinned.has_awaitable_change |=
        writer != nullptr && std::ranges::count(writer->ancestors(), key_of(pinned.task)) > 0;
    if (pinned.copy.defined()) continue;
    const Tensor& view = pinned.view;
    const auto twin = std::ranges::find_if(
        copied, [&](const Pinned* other) { return is_same_view(other->view, view); });
    pinned.copy = twin == copied.end() ? copy_to_host(view) : (*twin)->copy;
    if (twin == copied.end()) copied.push_back(&pinned);
  }
}

void Snapshots::before_move(const Storage& storage) {
  const Snapshots* task = current_task();
  if (task == nullptr || !storage.is_pinned()) return;
  PinTable& table = PinTable::get();
  const std::scoped_lock lock(table.mutex);
  table.remove_own(table.of(storage), task->serial_);
}

}  // namespace troupe
