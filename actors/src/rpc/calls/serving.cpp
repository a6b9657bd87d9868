#include "rpc/calls/serving.hpp"

#include "rpc/calls/functions.hpp"
#include "rpc/calls/payload.hpp"
#include "rpc/protocol/hold.hpp"
#include "troupe/tensor/snapshot_scope.hpp"

namespace troupe::rpc {
namespace {

using CallArguments = std::pair<List, Dict>;

uint64_t key_of(const Runtime& runtime, const Call& call) {
  return random_key({runtime.options.seed, static_cast<uint64_t>(runtime.mail.rank()),
                     static_cast<uint64_t>(maker_of(call.id)), call.random_key});
}

/// A call that this worker has taken in, until it is answered.
class Service : public std::enable_shared_from_this<Service> {
 public:
  Service(Runtime& runtime, Call call)
      : runtime_(runtime.shared_from_this()),
        references_(adopt(runtime, call.arguments)),
        scope_{runtime.contexts.enter(call.context, maker_of(call.id)),
               call.level + 1,
               call.records,
               call.precision,
               call.id,
               key_of(runtime, call),
               nullptr,
               call.ancestors},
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
      if (call_.keeps || reference->token().owner != runtime_->mail.rank()) continue;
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
    Box result = outcome.result();
    if (kept_) kept_->set(result);
    Parcel parcel = encode(call_.keeps ? Value() : result.value(), wire::TensorMode::live);
    runtime_->check_limits(parcel);
    // A tensor that nobody else holds need not be copied, but a reference must stay held until its
    // owner has been told of the next holder.
    const std::vector<std::any> references = parcel.attachments;
    outcome = AnyFuture::ready();
    result = {};

    const GradMode recording(scope_.records);
    Payload payload = pack(*runtime_, std::move(parcel),
                           {caller(), scope_.context, &call_.way_back, Packing::Copy::result});
    announce_references(*runtime_, payload.references, caller());
    runtime_->mail.send(caller(), Reply{.call = call_.id, .result = std::move(payload)}, call_.id);
  } catch (...) {
    fail(std::current_exception());
  }

  void fail(const std::exception_ptr& error) const {
    const Failure failure =
        Failure::of(error, runtime_->self().name, fmt::format("'{}'", call_.function));
    if (call_.keeps) fail_object(kept_, failure.to_exception());
    runtime_->mail.send(caller(), Reply{call_.id, failure}, call_.id);
  }

  int caller() const { return maker_of(call_.id); }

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

void refuse_call(Runtime& runtime, int caller, Id call, const std::exception_ptr& error) {
  const Failure failure = Failure::of(error, runtime.self().name, "taking in the call");
  if (const auto object = runtime.objects.begin(call)) fail_object(object, failure.to_exception());
  runtime.mail.send(caller, Reply{.call = call, .failure = failure, .is_refusal = true}, call);
}

void Call::check() const try {
  auto [positional, named] = decode<CallArguments>(outline(arguments));
  // This check only saves receiving the tensors of a bad call. Without tensors, the call itself
  // reports any mismatch.
  if (arguments.tensors.empty()) return;
  invoke(find_callable(function), std::move(positional), std::move(named), true);
} catch (...) {
  std::rethrow_exception(
      Failure::of(std::current_exception(), self().name, fmt::format("'{}'", function))
          .to_exception());
}

}  // namespace troupe::rpc
