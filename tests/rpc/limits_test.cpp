#include <atomic>
#include <csignal>
#include <thread>

#include "rpc/calls/runtime.hpp"
#include "workers.hpp"

namespace troupe::test {
namespace {

constexpr int64_t mib = 1 << 20;

void swallow(const Tensor& /*x*/) { await_gate(); }

/// Answers all its callers once three have come.
rpc::Future<void> meet(const Tensor& /*x*/) {
  static const rpc::Promise<void> all_here;
  static std::atomic<int> count = 0;
  if (++count == 3) all_here.set();
  return all_here.future();
}

int64_t bounce(int other, const Tensor& x, int depth) {
  return depth == 0 ? x.numel() : rpc::call<bounce>(other, rpc::self().rank, x, depth - 1);
}

const AtStart register_limits([] {
  rpc::register_function<swallow>("swallow");
  rpc::register_function<meet>("meet");
  rpc::register_function<bounce>("bounce");
});

struct NarrowWorkers : Workers {
  NarrowWorkers() : Workers("narrow") {}
};

TEST_F(NarrowWorkers, AFastSenderWaitsForASlowReceiverAndBothStaySmall) {
  const Tensor x = ones({4 * mib}, DType::u8);
  const std::vector<pid_t> processes = worker_processes();
  std::atomic<int> sent = 0;
  std::vector<rpc::Future<void>> calls;
  std::jthread sender([&] {
    for (; sent < 200; ++sent) calls.push_back(rpc::call_async<swallow>(1, x));
  });
  ASSERT_TRUE(eventually([&] { return sent >= 15; }));
  await_all_asleep(processes);
  EXPECT_EQ(sent, 15);
  EXPECT_ERROR(rpc::call<swallow>({1, 20ms}, x), rpc::TimeoutError, "behind earlier calls");

  // A deeper call passes the queue.
  rpc::ready(0).then([](int) { rpc::call<open_gate>(1); }).wait();
  sender.join();
  rpc::wait_all(calls);
  EXPECT_LE(peak_tensor_memory(), 80 * mib);
  EXPECT_LE(rpc::call<peak_tensor_memory>(1), 80 * mib);
}

TEST_F(NarrowWorkers, LargeCallsThatWaitForLaterOnesStillComplete) {
  const Tensor x = zeros({40 * mib}, DType::u8);
  EXPECT_EQ(rpc::call<bounce>(1, 2, x, 4), x.numel());
  rpc::wait_all(std::vector{rpc::call_async<meet>(1, x), rpc::call_async<meet>(1, x),
                            rpc::call_async<meet>(1, x)});
}

using Limits = Workers;

/// Sends a call that no honest caller would, and waits for the answer.
void forge_call(const std::string& function, const std::string& body, const Tensors& tensors) {
  const auto runtime = rpc::runtime();
  const rpc::Id id = runtime->mail.new_id();
  const rpc::PendingCalls::Entry entry{.callee = 1};
  ASSERT_FALSE(runtime->calls.add(id, entry, false));
  runtime->mail.send(1, rpc::Call{id, function, {body, tensors}}, id);
  entry.promise.future().result();
}

TEST_F(Limits, MalformedPayloadsAreRefusedBeforeTheirTensorsAreAllocated) {
  const Tensor x = zeros({32 * mib}, DType::u8);
  const std::string body =
      encode(std::pair(rpc::List{x}, rpc::Dict{}), wire::TensorMode::live).body;
  std::string deep;
  for (int i = 0; i < 100'000; ++i)
    deep +=
        encode(std::pair(uint64_t{1}, uint64_t{rpc::Value(rpc::List{}).variant().index()})).body;

  EXPECT_ERROR(forge_call("neg", body.substr(0, body.size() - 1), {x}), Error, "1 bytes early");
  EXPECT_ERROR(forge_call("neg", body + "x", {x}), Error, "too many");
  EXPECT_ERROR(forge_call("neg", body, {x, x}), Error, "1 tensors too many");
  EXPECT_ERROR(forge_call("neg", body, {}), Error, "lacks a tensor");
  EXPECT_ERROR(forge_call("neg", std::string(64, '\xff'), {x}), Error, "where less than");
  EXPECT_ERROR(forge_call("neg", deep, {x}), Error, "more than 64 deep");
  EXPECT_ERROR(forge_call("neg", std::string(64 * mib, '\0'), {x}), InputError,
               "the limit is 64 MiB");
  EXPECT_ERROR(rpc::call(1, "absent", {x}), InputError, "'absent'");
  EXPECT_ERROR(rpc::call(1, "softmax", {x, "last"}), TypeError, "'dim'");
  EXPECT_LT(rpc::call<peak_tensor_memory>(1), mib);

  forge_call("numel", body, {x});
  EXPECT_GE(rpc::call<peak_tensor_memory>(1), x.bytes());
}

TEST_F(Limits, TheCallerItselfRefusesWhatIsPastOne) {
  rpc::Value deep;
  for (int i = 0; i < wire::max_nesting - 1; ++i) deep = rpc::List{deep};
  EXPECT_FALSE(rpc::call(1, "echo_value", {deep}).empty());
  EXPECT_ERROR(rpc::call(1, "echo_value", {rpc::List{deep}}), Error, "more than 64 deep");
  EXPECT_ERROR(rpc::call<neg>(1, zeros({}).expand({int64_t{5} << 30})), InputError,
               "past the limit");
  EXPECT_ERROR(rpc::call(1, "expand", {zeros({}), Shape{int64_t{5} << 30}}), InputError,
               "past the limit");
}

struct FrugalWorkers : Workers {
  FrugalWorkers() : Workers("frugal") {}
};

TEST_F(FrugalWorkers, ACalleeWithALowerLimitRefusesAndGoesOnServing) {
  EXPECT_ERROR(rpc::call<neg>(1, zeros({mib})), InputError, "past the limit of 1048576 bytes");
  EXPECT_ERROR(rpc::remote<neg>(1, zeros({mib})).fetch(), InputError, "past the limit");
  EXPECT_LT(rpc::call<peak_tensor_memory>(1), mib);
  EXPECT_TRUE(same_bits(rpc::call<neg>(1, ones({2})), -ones({2})));
  EXPECT_TRUE(all_is_released());
}

struct FrugalCaller : Workers {
  FrugalCaller() : Workers("plain", {.node = {.max_message_bytes = mib}}) {}
};

TEST_F(FrugalCaller, RefusesALargeResultAndGoesOnCalling) {
  EXPECT_ERROR(rpc::call(1, "zeros", {Shape{mib}}), InputError, "past the limit");
  EXPECT_EQ(rpc::call(1, "zeros", {Shape{9}}).as<Tensor>().numel(), 9);
}

}  // namespace
}  // namespace troupe::test
