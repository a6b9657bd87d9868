#include "rpc/messaging/broadcasts.hpp"

#include "rpc/calls/calling.hpp"
#include "rpc/calls/functions.hpp"
#include "rpc/protocol/actor_messages.hpp"

namespace troupe::rpc {

std::shared_ptr<const Id> Broadcasts::begin(Tensors tensors) {
  const Id id = runtime_->mail.new_id();
  const std::scoped_lock lock(mutex_);
  entries_.emplace(id, Entry{ready(std::move(tensors))});
  return {new Id(id), [worker = runtime_->weak_from_this()](const Id* owned) {
            if (const auto kept = worker.lock()) kept->broadcasts->end(*owned);
            delete owned;
          }};
}

Future<Tensors> Broadcasts::fetch(Id broadcast) {
  std::unique_lock lock(mutex_);
  if (const auto found = entries_.find(broadcast); found != entries_.end())
    return found->second.tensors;
  const AnyPromise promise;
  const Future<Tensors> tensors(promise.future());
  entries_.emplace(broadcast, Entry{tensors});
  lock.unlock();

  request(*runtime_, maker_of(broadcast),
          {"troupe.broadcast.source", {broadcast, runtime_->mail.self()}}, {.is_internal = true})
      .on_ready([this, broadcast, promise](const AnyFuture& source) {
        if (!source.error()) {
          fetch_from(Future<WorkerId>(source).wait(), broadcast, promise);
          return;
        }
        end(broadcast);
        promise.fail(source.error());
      });
  return tensors;
}

void Broadcasts::fetch_from(WorkerId source, Id broadcast, const AnyPromise& promise) {
  request(*runtime_, source, {"troupe.broadcast.copy", {broadcast}}, {.is_internal = true})
      .on_ready([=, this](const AnyFuture& copy) {
        if (copy.error() && source != maker_of(broadcast)) {
          fetch_from(maker_of(broadcast), broadcast, promise);
        } else {
          promise.follow([&] { return copy; });
        }
      });
}

void Broadcasts::end(Id broadcast) {
  std::unique_lock lock(mutex_);
  const auto entry = entries_.extract(broadcast);
  lock.unlock();
  if (!entry) return;
  for (const WorkerId receiver : entry.mapped().receivers)
    runtime_->mail.send(receiver, EndBroadcast{broadcast});
}

Broadcasts::Entry& Broadcasts::entry_of(Id broadcast) {
  const auto found = entries_.find(broadcast);
  if (found == entries_.end()) throw Error("the broadcast has ended");
  return found->second;
}

WorkerId Broadcasts::assign_source(Id broadcast, WorkerId receiver) {
  const std::scoped_lock lock(mutex_);
  std::vector<WorkerId>& receivers = entry_of(broadcast).receivers;
  const size_t index = receivers.size();
  receivers.push_back(receiver);
  return index == 0 ? runtime_->mail.self() : receivers[(index - 1) / 2];
}

Future<Tensors> Broadcasts::copy(Id broadcast) {
  const std::scoped_lock lock(mutex_);
  return entry_of(broadcast).tensors;
}

void Broadcasts::on_change(const Worker& /*worker*/) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [this](const auto& entry) {
    return !runtime_->mail.is_live(maker_of(entry.first));
  });
}

void Broadcasts::on_stop() { on_change({}); }

void add_broadcast_functions() {
  add_agent_function("broadcast.source", [](Id broadcast, WorkerId receiver) {
    return runtime()->broadcasts->assign_source(broadcast, receiver);
  });
  const auto copy = [](Id broadcast) { return runtime()->broadcasts->copy(broadcast); };
  add_built_in("broadcast.copy", nullptr, detail::make_function(copy), RunsOn::agent, true);
}

}  // namespace troupe::rpc
