#include "serving.hpp"

#include "functions.hpp"
#include "hold.hpp"
#include "payload.hpp"

namespace troupe::rpc {
namespace {

using CallArguments = std::pair<List, Dict>;

/// A call that this worker has taken in, until it is answered.
class Service : public std::enable_shared_from_this<Service> {
 public:
  Service(Runtime& runtime, Call call)
      : runtime_(runtime.shared_from_this()),
        references_(adopt(runtime, call.arguments)),
        scope_{runtime.contexts.enter(call.context, maker_of(call.id)), call.level + 1,
               call.records, call.precision, call.id},
        kept_(call.keeps ? runtime.objects.begin(call.id) : std::nullopt),
        call_(std::move(call)) {}

  /// No call may hold a thread that the making of an object needs, since it may wait for that
  /// object. So objects are made in a lane of their own, in order, and other calls wait outside
  /// theirs.
  void schedule() try {
    callable_ = &find_callable(call_.function);
    if (callable_->place == RunsOn::agent) {
      run(MayBlock::no);
      return;
    }
    for (const Value::Reference& reference : references_) {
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
    auto [positional, named] = decode<CallArguments>(
        unpack(std::move(call_.arguments), std::exchange(references_, {}), scope_.context));
    const AnyFuture outcome = invoke(*callable_, std::move(positional), std::move(named));
    if (callable_->place == RunsOn::executor && !outcome.is_ready()) {
      runtime_->mail.send(caller(), Deferred{call_.id});
    }
    outcome.on_ready([self = shared_from_this()](const AnyFuture& done) { self->answer(done); });
  } catch (...) {
    fail(std::current_exception());
  }

  void answer(const AnyFuture& outcome) const try {
    const Box& result = outcome.result();
    if (kept_) kept_->set(result);
    const Value value = call_.keeps ? Value() : result.value();
    Parcel parcel = encode(value, wire::TensorMode::live);
    runtime_->check_limits(parcel);

    // An actor goes on to its next message, which may change what it has returned.
    const bool copies = callable_->place == RunsOn::agent;
    const GradMode recording(scope_.records);
    Payload payload =
        pack(*runtime_, std::move(parcel), {caller(), scope_.context, &call_.way_back, copies});
    announce_references(*runtime_, payload.references, caller());
    runtime_->mail.send(caller(), Reply{.call = call_.id, .result = std::move(payload)}, call_.id);
  } catch (...) {
    fail(std::current_exception());
  }

  void fail(const std::exception_ptr& error) const {
    const Failure failure =
        Failure::of(error, runtime_->self().name, fmt::format("'{}'", call_.function));
    if (kept_) kept_->fail(failure.to_exception());
    runtime_->mail.send(caller(), Reply{call_.id, failure}, call_.id);
  }

  int caller() const { return maker_of(call_.id); }

  std::shared_ptr<Runtime> runtime_;
  std::vector<Value::Reference> references_;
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
  if (const auto object = runtime.objects.begin(call)) object->fail(failure.to_exception());
  runtime.mail.send(caller, Reply{.call = call, .failure = failure, .is_refusal = true}, call);
}

void Call::check() const try {
  auto [positional, named] = decode<CallArguments>(outline(arguments));
  // Without tensors there is nothing to save, and the call itself will tell.
  if (arguments.tensors.empty()) return;
  invoke(find_callable(function), std::move(positional), std::move(named), true);
} catch (...) {
  std::rethrow_exception(
      Failure::of(std::current_exception(), self().name, fmt::format("'{}'", function))
          .to_exception());
}

}  // namespace troupe::rpc
