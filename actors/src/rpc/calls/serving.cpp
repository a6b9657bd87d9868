#include "rpc/calls/serving.hpp"

#include "rpc/calls/functions.hpp"
#include "rpc/protocol/hold.hpp"
#include "troupe/tensor/snapshot_scope.hpp"

namespace troupe::rpc {
namespace {

using CallArguments = std::pair<List, Dict>;

/// A call that this worker has taken in, until it is answered.
class Service : public std::enable_shared_from_this<Service> {
 public:
  Service(Runtime& runtime, Call call)
      : runtime_(runtime.shared_from_this()),
        references_(adopt(runtime, call.arguments)),
        scope_(scope_for(runtime, call.id, call.scope,
                         runtime.contexts.enter(call.scope.context, maker_of(call.id)))),
        kept_(call.keeps ? runtime.objects.begin(call.id) : std::nullopt),
        call_(std::move(call)) {}

  /// Queues the call. A call that waits for an object must not hold a thread that is needed to make
  /// that object. So calls that make objects run in order, in a lane of their own, and any other
  /// call is queued only once the objects that it refers to exist.
  void schedule() try {
    callable_ = &find_callable(call_.function);
    if (callable_->place == RunsOn::agent) {
      run(MayBlock::no);
      return;
    }
    while (awaited_ < references_.size()) {
      const Value::Reference& reference = references_[awaited_++];
      if (call_.keeps || reference->token().owner != runtime_->mail.self()) continue;
      if (const AnyFuture object = runtime_->objects.find(reference->token().object);
          !object.is_ready()) {
        object.on_ready([self = shared_from_this()](const AnyFuture&) { self->schedule(); });
        return;
      }
    }
    runtime_->executor.run({scope_.level, call_.keeps},
                           [self = shared_from_this()] { self->run(MayBlock::yes); });
  } catch (...) {
    fail(std::current_exception());
  }

 private:
  void run(MayBlock blocking) try {
    const UseScope use(scope_, blocking);
    Parcel arguments =
        unpack(std::move(call_.arguments), std::exchange(references_, {}), scope_.context);
    const bool runs_user_code = callable_->place == RunsOn::executor;
    std::optional<Tracer::Span> span;
    if (runs_user_code) span.emplace(runtime_->tracer, call_.function, call_.id);
    const bool sends_tensors =
        runs_user_code && !call_.keeps && callable_->function.may_return_tensors;
    const SnapshotScope snapshots(
        sends_tensors ? std::make_shared<Snapshots>(arguments.tensors) : nullptr, scope_.ancestors);
    auto [positional, named] = decode<CallArguments>(arguments);
    arguments = {};
    AnyFuture outcome = invoke(*callable_, std::move(positional), std::move(named));
    if (outcome.is_ready()) {
      answer(std::move(outcome));
      return;
    }
    if (runs_user_code) runtime_->mail.send(caller(), Deferred{call_.id});
    outcome.on_ready([self = shared_from_this()](const AnyFuture& done) { self->answer(done); });
  } catch (...) {
    fail(std::current_exception());
  }

  void answer(AnyFuture outcome) const try {
    const Box& result = outcome.result();
    if (kept_) kept_->set(result);
    send_result(*runtime_, return_path(), call_.keeps ? AnyFuture::ready() : std::move(outcome));
  } catch (...) {
    fail(std::current_exception());
  }

  void fail(const std::exception_ptr& error) const {
    const Failure failure =
        Failure::of(error, runtime_->self().name, fmt::format("'{}'", call_.function));
    if (call_.keeps) fail_object(kept_, failure.to_exception());
    send_failure(*runtime_, return_path(), failure);
  }

  ReturnPath return_path() const {
    const bool is_constant = callable_ != nullptr && callable_->returns_constants;
    return {call_.id,       0,
            scope_.context, scope_.records,
            call_.way_back, is_constant ? Copying::none : Copying::result};
  }

  WorkerId caller() const { return maker_of(call_.id); }

  std::shared_ptr<Runtime> runtime_;
  std::vector<Value::Reference> references_;
  // How many of `references_` have been waited for. Each is waited for only once, since its object
  // may be gone for good.
  size_t awaited_ = 0;
  Scope scope_;
  std::optional<AnyPromise> kept_;
  Call call_;
  const Callable* callable_ = nullptr;
};

}  // namespace

void serve(Runtime& runtime, Call call) {
  std::make_shared<Service>(runtime, std::move(call))->schedule();
}

Scope scope_for(Runtime& runtime, Id call, CallerScope caller,
                std::shared_ptr<ContextState> context) {
  return {
      .runtime = runtime.shared_from_this(),
      .context = std::move(context),
      .level = caller.level + 1,
      .records = caller.records,
      .precision = caller.precision,
      .random_key = random_key({runtime.options.seed, static_cast<uint64_t>(runtime.mail.self()),
                                static_cast<uint64_t>(maker_of(call)), caller.random_key}),
      .ancestors = std::move(caller.ancestors)};
}

void send_result(Runtime& runtime, const ReturnPath& path, AnyFuture outcome) {
  // The outcome is dropped before `pack`, which copies only the tensors that something else holds.
  Parcel parcel = encode(AnyFuture(std::move(outcome)).result().value(), wire::TensorMode::live);
  runtime.check_limits(parcel);
  const WorkerId caller = maker_of(path.call);
  const GradMode recording(path.records);
  Packed packed =
      pack(std::move(parcel), path.context, path.copying, Lender(runtime, caller, &path.devices));
  Reply reply{.call = path.call,
              .result = address(runtime, packed, caller, &path.devices),
              .channel = path.channel};
  announce_references(runtime, reply.result.references, caller);
  runtime.mail.send(caller, std::move(reply), path.call);
}

void send_failure(Runtime& runtime, const ReturnPath& path, const Failure& failure) {
  runtime.mail.send(maker_of(path.call),
                    Reply{.call = path.call, .failure = failure, .channel = path.channel},
                    path.call);
}

void refuse_call(Runtime& runtime, Id call, const std::exception_ptr& error) {
  const Failure failure = Failure::of(error, runtime.self().name, "taking in the call");
  if (const auto object = runtime.objects.begin(call)) fail_object(object, failure.to_exception());
  runtime.mail.send(maker_of(call), Reply{.call = call, .failure = failure, .is_refusal = true},
                    call);
}

void Call::check() const try {
  auto [positional, named] = decode<CallArguments>(outline(arguments));
  // This check only saves receiving the tensors of a bad call. Without tensors, the call itself
  // reports any mismatch.
  if (arguments.tensors.empty()) return;
  invoke(find_callable(function), std::move(positional), std::move(named), true);
} catch (...) {
  const auto worker = runtime_if_any();
  std::rethrow_exception(Failure::of(std::current_exception(),
                                     worker ? worker->self().name : "a new worker",
                                     fmt::format("'{}'", function))
                             .to_exception());
}

}  // namespace troupe::rpc
