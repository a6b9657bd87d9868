#include "rpc/calls/runtime.hpp"

#include "link/link.hpp"
#include "rpc/calls/calling.hpp"

namespace troupe::rpc {
namespace {

thread_local bool stopping = false;

struct CurrentRuntime {
  std::mutex mutex;
  std::shared_ptr<Runtime> runtime;

  static CurrentRuntime& get() {
    // Never destroyed: static `Ref`s may still need it.
    static auto* const current = new CurrentRuntime;
    return *current;
  }

  static void set(std::shared_ptr<Runtime> runtime) {
    const std::scoped_lock lock(get().mutex);
    get().runtime.swap(runtime);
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
  };
}

}  // namespace

Runtime::Runtime(Options settings) : options(std::move(settings)), objects(object_hooks(*this)) {}

void Runtime::start(Node& node, std::vector<Member> members, int rank) {
  Exchange& exchange = node.exchange();
  seed_scopes(random_key({options.seed, static_cast<uint64_t>(rank)}));
  set_process_key(rank == 0 ? options.seed : random_key(options.seed, fmt::to_string(rank)));
  mail.open(exchange, std::move(members), rank);
  executor.start(node);
  exchange.enroll(agent_name, spawn_agent(exchange, shared_from_this()));
  CurrentRuntime::set(shared_from_this());
}

void Runtime::stop() {
  stopping = true;
  CurrentRuntime::set(nullptr);
  mail.close();
  executor.stop();
  for (int rank = 0; rank < mail.size(); ++rank) {
    calls.lose(rank, "RPC has ended on this worker");
    contexts.lose(rank);
  }
  objects.clear();
  stopping = false;
}

bool is_stopping() { return stopping; }

int64_t Runtime::check_limits(const Parcel& parcel) const {
  return actors::check_limits(parcel, options.node.max_message_bytes);
}

void Runtime::set_alarm() const {
  mail.with_exchange(
      [](const Exchange& exchange) { caf::anon_send(exchange.find(agent_name), Alarm{}); });
}

void Runtime::lose(int worker, const std::string& cause) {
  const std::string text = describe_loss(mail.worker(worker), cause);
  calls.lose(worker, text);
  contexts.lose(worker);
  objects.lose(worker, text);
}

std::shared_ptr<Runtime> runtime_if_any() {
  CurrentRuntime& current = CurrentRuntime::get();
  const std::scoped_lock lock(current.mutex);
  return current.runtime;
}

std::shared_ptr<Runtime> runtime() {
  if (auto current = runtime_if_any()) return current;
  throw Error("RPC has not been initialized, or has been joined; call rpc::init first");
}

}  // namespace troupe::rpc
