#include "rpc/calls/runtime.hpp"

#include "link/link.hpp"
#include "rpc/calls/calling.hpp"

namespace troupe::rpc {
namespace {

thread_local bool stopping = false;

struct ProcessRuntime {
  std::mutex mutex;
  std::shared_ptr<Runtime> runtime;

  static ProcessRuntime& get() {
    // Never destroyed: static `Ref`s may still need it.
    static auto* const process = new ProcessRuntime;
    return *process;
  }
};

Objects::Hooks object_hooks(Runtime& runtime) {
  return {
      .ask_maker =
          [&runtime](Id object) {
            request(runtime, maker_of(object), {"troupe.ping"}, {.is_internal = true})
                .on_ready([&runtime, object](const AnyFuture&) { runtime.objects.settle(object); });
          },
      .dispose =
          [&runtime](AnyFuture object) {
            runtime.executor.run({0, false}, [object = std::move(object)] {});
          },
      .is_live = [&runtime](WorkerId worker) { return runtime.mail.is_live(worker); },
  };
}

}  // namespace

Runtime::Runtime(Options settings, std::shared_ptr<Platform> outside)
    : options(std::move(settings)), platform(std::move(outside)), objects(object_hooks(*this)) {}

void Runtime::stop() {
  if (is_stopped_.exchange(true)) return;
  const UseRuntime use(shared_from_this());
  stopping = true;
  mail.close();
  executor.stop();
  platform->close();
  for (const auto& observer : observers()) observer->on_stop();
  timers.stop();
  calls.fail_lost();
  contexts.end_lost();
  objects.clear();
  stopping = false;
}

bool is_stopping() { return stopping; }

int64_t Runtime::check_limits(const Parcel& parcel) const {
  return actors::check_limits(parcel, options.node.max_message_bytes);
}

const DeviceMap* Runtime::device_map_for(WorkerId callee) const {
  if (options.device_maps.empty()) return nullptr;
  const auto map = options.device_maps.find(mail.worker(callee).name);
  return map == options.device_maps.end() ? nullptr : &map->second;
}

void Runtime::run_on_agent(std::function<void()> task) const {
  platform->deliver("rpc.task", caf::make_message(AgentTask{{}, std::move(task)}));
}

void Runtime::log(const std::string& line) const {
  if (!is_stopped()) platform->log(printable(line));
}

void Runtime::add_observer(std::weak_ptr<Observer> observer) {
  const std::scoped_lock lock(observers_mutex_);
  std::erase_if(observers_, [](const auto& other) { return other.expired(); });
  observers_.push_back(std::move(observer));
}

std::vector<std::shared_ptr<Observer>> Runtime::observers() {
  std::vector<std::shared_ptr<Observer>> live;
  const std::scoped_lock lock(observers_mutex_);
  for (const auto& observer : observers_) {
    if (auto kept = observer.lock()) live.push_back(std::move(kept));
  }
  return live;
}

void Runtime::announce(const Worker& worker) {
  for (const auto& observer : observers()) observer->on_change(worker);
  if (worker.is_live()) return;
  calls.fail_lost();
  contexts.end_lost();
  objects.lose(id_of(worker), describe_loss(worker));
}

std::shared_ptr<Runtime> runtime_if_any() {
  std::shared_ptr<Runtime> current = UseRuntime::current();
  if (!current) {
    const std::scoped_lock lock(ProcessRuntime::get().mutex);
    current = ProcessRuntime::get().runtime;
  }
  return current && !current->is_stopped() ? current : nullptr;
}

void set_process_runtime(std::shared_ptr<Runtime> runtime) {
  const std::scoped_lock lock(ProcessRuntime::get().mutex);
  ProcessRuntime::get().runtime.swap(runtime);
}

std::shared_ptr<Runtime> runtime() {
  if (auto current = runtime_if_any()) return current;
  throw Error("RPC has not been initialized, or has been joined; call rpc::init first");
}

}  // namespace troupe::rpc
