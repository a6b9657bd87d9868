#include "rpc/calls/calling.hpp"

#include "rpc/calls/payload.hpp"
#include "rpc/protocol/hold.hpp"
#include "rpc/state/context_state.hpp"
#include "troupe/tensor/sweep.hpp"

namespace troupe::rpc {

AnyFuture request(Runtime& runtime, WorkerId callee, Invocation invocation, Manner manner) {
  const DeviceMap* devices = runtime.device_map_for(callee);
  Scope scope = manner.is_internal ? Scope::current() : Scope::branch();
  if (manner.is_internal || (scope.context && scope.context->has_ended())) scope.context = nullptr;

  const std::pair arguments(std::move(invocation.positional), std::move(invocation.named));
  Parcel parcel = encode(arguments, wire::TensorMode::live);
  const int64_t bytes = runtime.check_limits(parcel);
  const bool needs_no_copy = manner.is_awaited && !manner.timeout && callee != runtime.mail.self();
  Packed packed =
      pack(std::move(parcel), scope.context, needs_no_copy ? Copying::none : Copying::shared,
           Lender(runtime, callee, devices));
  const Id id = manner.keep_as != 0 ? manner.keep_as : runtime.mail.new_id();
  Call call{.id = id,
            .function = std::move(invocation.function),
            .arguments = address(runtime, packed, callee, devices),
            .keeps = manner.keep_as != 0,
            .way_back = inverse(devices),
            .scope = scope.passed_on()};

  const AnyPromise promise;
  PendingCalls::Entry entry{
      .token = manner.is_standing ? nullptr : runtime.activity->begin(),
      .promise = promise,
      .callee = callee,
      .description = fmt::format("'{}' on {}", call.function, runtime.mail.worker(callee).name),
      .level = scope.level,
      .cost = manner.is_internal ? 0 : bytes + PendingCalls::bytes_per_call,
      .context = scope.context,
      .references = call.arguments.references};
  const AnyFuture future = promise.future();
  if (manner.timeout) runtime.timers.limit(future, *manner.timeout, entry.description);
  if (const auto loss =
          runtime.calls.add(id, std::move(entry), may_block() && !manner.is_internal)) {
    promise.fail(loss);
    return future;
  }

  if (!manner.is_internal) runtime.tracer.note_send(call.function, id);
  announce_references(runtime, call.arguments.references, callee);
  runtime.mail.send(callee, std::move(call), id);
  if (scope.context) runtime.contexts.note_member(scope.context->id(), callee);
  if (manner.timeout || !manner.is_awaited) {
    future.observe([worker = runtime.weak_from_this(), id](const AnyFuture&) {
      if (const auto kept = worker.lock()) kept->calls.abandon(id);
    });
  }
  return future;
}

AnyFuture request_of(Runtime& runtime, const Callee& callee, Invocation invocation, Manner manner) {
  manner.timeout = callee.timeout ? callee.timeout : runtime.options.timeout;
  return request(runtime, runtime.mail.resolve(callee), std::move(invocation), manner);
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
  const auto loans =
      reply.result.loans.empty() ? nullptr : runtime.gpu_routes.await_loans(call->callee);
  auto open = [call = std::move(*call), result = std::move(reply.result), references,
               loans]() mutable {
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
  return Future<Value>(request_of(*runtime(), callee, std::move(invocation), {.is_awaited = true}))
      .wait();
}

Future<Value> call_async(const Callee& callee, const std::string& function, List arguments,
                         Dict named) {
  const Future<Value> future(
      request_of(*runtime(), callee, {function, std::move(arguments), std::move(named)}));
  future.report_if_unheard("a call");
  return future;
}

}  // namespace troupe::rpc
