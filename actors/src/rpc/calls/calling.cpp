#include "rpc/calls/calling.hpp"

#include "rpc/calls/payload.hpp"
#include "rpc/protocol/hold.hpp"
#include "rpc/state/context_state.hpp"
#include "troupe/tensor/sweep.hpp"

namespace troupe::rpc {
namespace {

DeviceMap inverse(const DeviceMap& map) {
  DeviceMap back;
  for (const auto& [ours, theirs] : map) back.emplace(theirs, ours);
  return back;
}

}  // namespace

AnyFuture request(Runtime& runtime, const Callee& callee, Invocation invocation, Manner manner) {
  const int rank = runtime.mail.rank_of(callee);
  const std::string& name = runtime.mail.worker(rank).name;
  const auto timeout =
      callee.timeout || manner.is_internal ? callee.timeout : runtime.options.timeout;
  const auto map = runtime.options.device_maps.find(name);
  const DeviceMap* devices = map == runtime.options.device_maps.end() ? nullptr : &map->second;
  Scope scope = manner.is_internal ? Scope::current() : Scope::branch();
  if (manner.is_internal || (scope.context && scope.context->has_ended())) scope.context = nullptr;

  const std::pair arguments(std::move(invocation.positional), std::move(invocation.named));
  Parcel parcel = encode(arguments, wire::TensorMode::live);
  const int64_t bytes = runtime.check_limits(parcel);
  Call call{.id = manner.keep_as != 0 ? manner.keep_as : runtime.mail.new_id(),
            .function = std::move(invocation.function),
            .arguments =
                pack(runtime, std::move(parcel),
                     {rank, scope.context, devices,
                      manner.is_awaited && !timeout ? Packing::Copy::none : Packing::Copy::shared}),
            .keeps = manner.keep_as != 0,
            .way_back = devices != nullptr ? inverse(*devices) : DeviceMap(),
            .context = scope.context ? scope.context->id() : 0,
            .level = scope.level,
            .records = scope.records,
            .precision = scope.precision,
            .random_key = scope.random_key.value_or(0),
            .ancestors = scope.lineage()};

  PendingCalls::Entry entry{.token = manner.is_standing ? nullptr : runtime.activity->begin(),
                            .callee = rank,
                            .description = manner.subject.empty()
                                               ? fmt::format("'{}' on {}", call.function, name)
                                               : fmt::format("{} on {}", manner.subject, name),
                            .level = scope.level,
                            .cost = manner.is_internal ? 0 : bytes + PendingCalls::bytes_per_call,
                            .context = scope.context,
                            .references = call.arguments.references};
  if (timeout) entry.deadline = deadline_after(*timeout);
  const AnyFuture future = entry.promise.future();
  const Id id = call.id;
  if (!runtime.calls.add(id, std::move(entry), may_block() && !manner.is_internal)) return future;

  announce_references(runtime, call.arguments.references, rank);
  runtime.mail.send(rank, std::move(call), id);
  if (scope.context) runtime.contexts.note_member(scope.context->id(), rank);
  if (timeout) runtime.set_alarm();
  return future;
}

void take_reply(Runtime& runtime, Reply reply) {
  const std::vector<Value::Reference> references = adopt(runtime, reply.result);
  std::optional<PendingCalls::Entry> call = runtime.calls.take(reply.call);
  if (!call) return;
  if (reply.is_refusal) {
    for (const Token& token : call->references) {
      if (token.owner != call->callee) Hold::drop(runtime, token);
    }
  }
  if (reply.failure) {
    call->promise.fail(reply.failure->to_exception());
    return;
  }

  const bool has_devices = !reply.result.devices.empty();
  auto open = [call = std::move(*call), result = std::move(reply.result), references]() mutable {
    call.promise.follow([&] {
      const bool is_recorded = result.send != 0;
      const Parcel parcel = unpack(std::move(result), references, call.context);
      for (const Tensor& x : parcel.tensors) {
        if (!is_recorded && x.requires_grad()) autograd::note_fetched_copy(x, true);
      }
      return outcome_of([&] { return decode<Value>(parcel); });
    });
  };
  // A copy to a GPU takes too long for the agent's thread.
  if (has_devices) {
    runtime.executor.run(Executor::at_once, std::move(open));
  } else {
    open();
  }
}

void fail_call(Runtime& runtime, Id call, const std::exception_ptr& error) {
  if (const auto entry = runtime.calls.take(call)) entry->promise.fail(error);
}

void Reply::check() const {
  if (!failure) decode<Value>(outline(result));
}

Value call(const Callee& callee, const std::string& function, List arguments, Dict named) {
  expect_may_block("call", "call_async's future");
  Invocation invocation{function, std::move(arguments), std::move(named)};
  return Future<Value>(request(*runtime(), callee, std::move(invocation), {.is_awaited = true}))
      .wait();
}

Future<Value> call_async(const Callee& callee, const std::string& function, List arguments,
                         Dict named) {
  const Future<Value> future(
      request(*runtime(), callee, {function, std::move(arguments), std::move(named)}));
  future.report_if_unheard("a call");
  return future;
}

}  // namespace troupe::rpc
