#include <csignal>
#include <cstring>
#include <regex>

#include "workers.hpp"

namespace troupe::test {
namespace {

using Calls = Workers;

Tensor weighted(const Tensor& a, const Tensor& b, double by) { return a + by * b; }
void nothing() {}
void throw_out_of_range() { throw std::out_of_range("row 7 of 3"); }
void throw_at(int rank) { rpc::call<throw_out_of_range>(rank); }
Tensor heavy(const Tensor& x) { return sum(matmul(x, x)); }
rpc::Value echo_value(const rpc::Value& value) { return value; }
float echo_float(float value) { return value; }

struct Point {
  float x = 0;
  Tensor y;

  Point() = default;
  explicit Point(float x) : x(x), y(full({2}, x)) {}
  static float twice(float value) { return 2 * value; }
  Tensor shifted(const Tensor& by) const { return y + by; }

  TROUPE_FIELDS(x, y)
};

struct Unsendable {};
struct Custom : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Calls the other of two workers, `depth` times over.
int ping_pong(int other, int depth) {
  return depth == 0 ? 0 : 1 + rpc::call<ping_pong>(other, rpc::self().rank, depth - 1);
}

rpc::Future<Tensor> add_then_double(int rank, const Tensor& x) {
  return rpc::call_async<add>(rank, x, 1).then([](const Tensor& sum) { return 2 * sum; });
}

const AtStart register_calls([] {
  rpc::register_function<weighted>("weighted", {"a", "b", {"by", 10}});
  rpc::register_function<nothing>("nothing");
  rpc::register_function<throw_out_of_range>("throw_out_of_range");
  rpc::register_function<throw_at>("throw_at");
  rpc::register_function<heavy>("heavy");
  rpc::register_function<echo_value>("echo_value");
  rpc::register_function<echo_float>("echo_float");
  rpc::register_function<ping_pong>("ping_pong");
  rpc::register_function<add_then_double>("add_then_double");
  rpc::register_class<Point, float>("Point", {"x"});
  rpc::register_function<&Point::twice>("Point.twice");
  rpc::register_function<&Point::shifted>("Point.shifted", {"point", "by"});
  rpc::register_function("throw_custom", [] { throw Custom("mine"); });
  rpc::register_function("unsendable", [] { return Unsendable(); });
  rpc::register_function("break_promise", [] { return rpc::Promise<int>().future(); });
  rpc::register_function("increment", [](const Tensor& x) { x += 1; });
  rpc::register_function("is_recording", grad_enabled);
  rpc::register_function("join", [] { rpc::join(); });
  rpc::register_function("barrier", rpc::barrier);
});

static_assert(rpc::Takes<weighted, Tensor, Tensor, int>);
static_assert(!rpc::Takes<weighted, Tensor, Tensor>);
static_assert(!rpc::Takes<weighted, Tensor, Tensor, std::string>);
static_assert(rpc::Takes<&Point::shifted, rpc::Ref<Point>, Tensor>);
static_assert(!rpc::Takes<&Point::shifted, rpc::Ref<Tensor>, Tensor>);
static_assert(!rpc::Sendable<Unsendable> && !rpc::Sendable<std::vector<Unsendable>>);

Tensor by_name(const std::string& function, rpc::List arguments, rpc::Dict named = {}) {
  return rpc::call(neighbour(), function, std::move(arguments), std::move(named)).as<Tensor>();
}

TEST_ON_EVERY_WORKER(Calls, BuiltInOperationsEqualLocalOnes) {
  const int n = rpc::self().rank + 1;
  const Tensor x = ones({n, n});
  EXPECT_TRUE(same_bits(by_name("add", {x, x}), x + x));
  EXPECT_TRUE(same_bits(by_name("add", {x, n}), x + n));
  EXPECT_TRUE(same_bits(rpc::call<add>(fmt::format("worker{}", neighbour()), x, 0.5), x + 0.5));
  Tensors parts;
  for (int i = 0; i < 10; ++i) parts.push_back(x * i);
  EXPECT_TRUE(same_bits(by_name("stack", {parts}), stack(parts)));
  EXPECT_EQ(rpc::call(neighbour(), "min", {n + 1, n, n + 2}).as<int>(), n);
  EXPECT_EQ(rpc::call(neighbour(), "max", {n, 7.5}).as<double>(), 7.5);

  const Tensor image = randn({1, 2, 6, 6});
  const Tensor filter = randn({3, 2, 3, 3});
  EXPECT_TRUE(same_bits(by_name("min", {image, 1}, {{"keepdim", true}}), min(image, 1, true)));
  EXPECT_TRUE(same_bits(by_name("sum", {image, Dims{2, 3}}), sum(image, {2, 3})));
  EXPECT_TRUE(same_bits(by_name("zeros", {Shape{n}, DType::i32}), zeros({n}, DType::i32)));
  EXPECT_TRUE(same_bits(by_name("arange", {n}), arange(n)));
  EXPECT_TRUE(same_bits(by_name("transpose", {image}), image.transpose()));
  EXPECT_TRUE(same_bits(by_name("to", {image, DType::f64}), image.to(DType::f64)));
  const Tensor strided = conv2d(image, filter, {}, {.stride = 2});
  EXPECT_TRUE(
      close(by_name("conv2d", {image, filter}, {{"options", rpc::Dict{{"stride", 2}}}}), strided));
  EXPECT_TRUE(close(
      rpc::call<conv2d>(neighbour(), image, filter, Tensor(), ConvOptions{.stride = 2}), strided));
}

TEST_F(Calls, EveryPublicOperationIsKnownByName) {
  const auto folder = source_dir() / "tensor/include/troupe/tensor";
  const auto matches = [&](const std::string& header, const char* pattern) {
    const std::string text = read_file(folder / header);
    const std::regex expression(pattern);
    return std::vector<std::string>(
        std::sregex_token_iterator(text.begin(), text.end(), expression, 1), {});
  };
  int operations = 0;
  for (const std::string& header : matches("ops.hpp", R"(troupe/tensor/(\w+\.hpp))")) {
    if (header == "autograd.hpp") continue;
    for (const std::string& name : matches(header, R"(\n(?:  )?Tensors? (\w+)\()")) {
      if (name == "from_bytes" || name == "tensor" || name == "to_host")
        continue;                      // Of the caller's own memory.
      if (name == "leader") continue;  // Not public.
      EXPECT_ERROR(rpc::call(1, name), TypeError, "is missing") << name;
      ++operations;
    }
  }
  EXPECT_GT(operations, 120);
}

TEST_ON_EVERY_WORKER(Calls, UsersFunctionsTakePositionalAndNamedArguments) {
  const Tensor a = randn({3});
  const Tensor b = randn({3});
  EXPECT_TRUE(same_bits(rpc::call<weighted>(neighbour(), a, b, 2), weighted(a, b, 2)));
  EXPECT_TRUE(same_bits(by_name("weighted", {a, b, 2.0}), weighted(a, b, 2)));
  EXPECT_TRUE(
      same_bits(by_name("weighted", {}, {{"by", 3}, {"b", b}, {"a", a}}), weighted(a, b, 3)));
  EXPECT_TRUE(same_bits(by_name("weighted", {a}, {{"b", b}}), weighted(a, b, 10)));
  EXPECT_TRUE(rpc::call(neighbour(), "nothing").empty());
  rpc::call<nothing>(neighbour());
}

TEST_ON_EVERY_WORKER(Calls, ClassesAreConstructedAndTheirMethodsCalled) {
  const auto n = static_cast<float>(rpc::self().rank);
  const auto point = rpc::call(neighbour(), "Point", {}, {{"x", n}}).as<Point>();
  EXPECT_EQ(point.x, n);
  EXPECT_EQ(rpc::call<&Point::twice>(neighbour(), n), Point::twice(n));
  EXPECT_TRUE(same_bits(rpc::call<&Point::shifted>(neighbour(), point, ones({2})),
                        point.shifted(ones({2}))));
  EXPECT_TRUE(same_bits(by_name("Point.shifted", {point, ones({2})}), point.shifted(ones({2}))));
}

TEST_ON_EVERY_WORKER(Calls, EachFutureGivesItsOwnResult) {
  std::vector<rpc::Future<Tensor>> futures(100);
  for (int i = 0; i < 100; ++i) futures[i] = rpc::call_async<add>(neighbour(), ones({i, i}), i);
  for (int i = 99; i >= 0; --i) EXPECT_TRUE(same_bits(futures[i].wait(), ones({i, i}) + i));
}

TEST_ON_EVERY_WORKER(Calls, AThousandLightAndHeavyCallsRunAtOnce) {
  std::vector<rpc::Future<Tensor>> futures;
  futures.reserve(1000);
  for (int i = 0; i < 1000; ++i) {
    futures.push_back(i % 4 == 0 ? rpc::call_async<heavy>(neighbour(), eye(100) * i)
                                 : rpc::call_async<neg>(neighbour(), full({}, i)));
  }
  for (int i = 0; const Tensor& result : rpc::wait_all(futures)) {
    const double expected = i % 4 == 0 ? 100.0 * i * i : -i;
    EXPECT_NEAR(result.item(), expected, 1e-5 * std::abs(expected));
    ++i;
  }
}

TEST_F(Calls, WrongArgumentsAndUnknownNamesAreErrorsThatSaySo) {
  const Tensor x = ones({2});
  EXPECT_ERROR(by_name("nothing", {1}), TypeError, "it takes 0 arguments, but got 1");
  EXPECT_ERROR(by_name("heavy", {}), TypeError, "it takes 1 arguments, but got 0");
  EXPECT_ERROR(by_name("weighted", {x}), TypeError,
               "'weighted' threw troupe::TypeError: the argument 'b' is missing");
  EXPECT_ERROR(by_name("weighted", {x, "text"}), TypeError,
               "'b': expected a tensor, but got a string");
  EXPECT_ERROR(by_name("weighted", {x, x}, {{"a", x}}), TypeError, "'a' is given twice");
  EXPECT_ERROR(by_name("weighted", {x, x}, {{"bye", 1}}), TypeError, "no parameter called 'bye'");
  EXPECT_ERROR(by_name("softmax", {x, int64_t{1} << 40}), TypeError, "expected an integer from");
  EXPECT_ERROR(by_name("Point.shifted", {DType::f32, x}), TypeError,
               "Point, but got a troupe::DType");
  EXPECT_ERROR(by_name("conv1d", {x, x}, {{"options", rpc::Dict{{"strid", 2}}}}), TypeError,
               "no option 'strid'");
  EXPECT_ERROR(by_name("unsendable", {}), TypeError, "Unsendable cannot be sent");
  EXPECT_ERROR(by_name("nothing", {}).numel(), Error, "undefined");
  EXPECT_ERROR(by_name("ad", {x}), InputError, "no function is registered as 'ad'");
  EXPECT_ERROR(by_name("ad", {}), InputError, "no function is registered as 'ad'");
  EXPECT_ERROR(rpc::call("worker9", "nothing"), InputError, "no worker called 'worker9'");
  EXPECT_ERROR(rpc::call(-1, "nothing"), InputError, "no worker of rank -1");
  EXPECT_ERROR(rpc::call<neighbour>(1, 1), InputError, "is not registered");
  EXPECT_ERROR(rpc::call(1, "join"), Error, "it would wait for itself");
  EXPECT_ERROR(rpc::call(1, "barrier"), Error, "it would wait for itself");
}

TEST_F(Calls, ExceptionsComeBackWithTheirTypeTextAndWorker) {
  const char* message = "worker2: 'throw_out_of_range' threw std::out_of_range: row 7 of 3";
  EXPECT_ERROR(rpc::call<throw_out_of_range>(2), std::out_of_range, message);
  const rpc::Future<void> nested = rpc::call_async<throw_at>(1, 2);
  EXPECT_ERROR(nested.wait(), rpc::RemoteError, message);
  EXPECT_ERROR(nested.wait(), std::out_of_range, message);
  EXPECT_ERROR(rpc::call<matmul>(1, ones({2, 3}), ones({2, 3})), ShapeError, "worker1");
  try {
    rpc::call(3, "throw_custom");
    ADD_FAILURE() << "it throws nothing";
  } catch (const rpc::RemoteError& error) {
    EXPECT_EQ(error.origin().worker, "worker3");
    EXPECT_EQ(error.origin().text, "mine");
    EXPECT_THAT(error.origin().type, testing::EndsWith("::Custom"));
  }
}

TEST_ON_EVERY_WORKER(Calls, NestedCallsCompleteHoweverDeepAndWide) {
  const int self = rpc::self().rank;
  EXPECT_EQ(rpc::call<ping_pong>(neighbour(), self, 100), 100);
  EXPECT_EQ(rpc::call<ping_pong>(self, self, 40), 40);
  std::vector<rpc::Future<int>> many;
  many.reserve(50);
  for (int i = 0; i < 50; ++i) many.push_back(rpc::call_async<ping_pong>(neighbour(), self, 3));
  EXPECT_THAT(rpc::wait_all(many), testing::Each(3));
}

TEST_F(Calls, ArgumentsArePassedByValue) {
  const Tensor x = zeros({1 << 22});
  rpc::call(0, "increment", {x});
  const rpc::Future<Tensor> total = rpc::call_async<sum>(1, x, Over(), false);
  x += 1;
  EXPECT_EQ(total.wait().item(), 0);
}

TEST_F(Calls, GradModeGoesAlongAndRandomNumbersDiffer) {
  EXPECT_TRUE(rpc::call(1, "is_recording").as<bool>());
  const NoGrad no_grad;
  EXPECT_FALSE(rpc::call(1, "is_recording").as<bool>());
  std::set<double> draws;
  for (int i = 0; i < 40; ++i)
    draws.insert(rpc::call(i % 4, "randn", {Shape{}, DType::f64}).as<Tensor>().item());
  EXPECT_EQ(draws.size(), 40);
}

TEST_F(Calls, ACallTimesOutAndTheCalleeGoesOnServing) {
  const rpc::Future<void> patient = rpc::call_async<await_gate>({1, rpc::Duration::max()});
  EXPECT_ERROR(rpc::call<await_gate>({1, 50ms}), rpc::TimeoutError,
               "'await_gate' on worker1 timed out");
  EXPECT_ERROR(rpc::call<await_gate>({1, 20ms}), rpc::TimeoutError, "timed out");
  EXPECT_FALSE(patient.wait_for(1ms));
  rpc::call<open_gate>(1);
  EXPECT_TRUE(patient.wait_for(rpc::Duration::max()));
  patient.wait();
  EXPECT_TRUE(all_is_released());
}

struct PatientCalls : Workers {
  PatientCalls() : Workers("plain", {.node = {.patience = 1h}}) {}
};

TEST_F(PatientCalls, ADeathFailsCallsAtOnceAndTheOthersGoOn) {
  const rpc::Future<void> in_flight = rpc::call_async<await_gate>(2);
  strike(2, SIGKILL);
  EXPECT_ERROR(in_flight.wait(), NodeError, "'await_gate' on worker2 failed: worker2 is lost");
  EXPECT_ERROR(rpc::call<nothing>(2), NodeError, "worker2 is lost");
  EXPECT_ERROR(rpc::call<throw_at>(1, 2), NodeError, "worker2 is lost");
  EXPECT_EQ(rpc::call<ping_pong>(1, 3, 4), 4);
}

TEST_F(Calls, FuturesChainAndCanBeAnswers) {
  const rpc::Future<Tensor> future = rpc::call_async<add_then_double>(1, 2, ones({2}));
  EXPECT_TRUE(same_bits(future.wait(), full({2}, 4)));
  EXPECT_TRUE(same_bits(future.wait(), full({2}, 4)));

  const rpc::Future<double> chained =
      future.then([](const Tensor& x) { return rpc::call_async<neg>(3, x); })
          .then([](const Tensor& x) { return rpc::call<heavy>(2, x).item(); });
  EXPECT_EQ(chained.wait(), 32);

  const rpc::Future<void> failed = rpc::call_async<throw_out_of_range>(1);
  EXPECT_ERROR(failed.then([] { ADD_FAILURE(); }).wait(), std::out_of_range, "row 7");
  EXPECT_TRUE(
      failed.then([](const rpc::Future<void>& done) { return done.error() != nullptr; }).wait());
  EXPECT_ERROR(rpc::wait_all(std::vector{rpc::call_async<nothing>(2), failed}), std::out_of_range,
               "row 7");
  EXPECT_ERROR(rpc::call(1, "break_promise"), Error, "the promise was dropped");
}

TEST(Futures, ALongChainSparesTheStack) {
  const rpc::Promise<int> start;
  rpc::Future<int> end = start.future();
  for (int i = 0; i < 50'000; ++i) end = end.then([](int count) { return count + 1; });
  start.set(0);
  EXPECT_EQ(end.wait(), 50'000);
}

TEST_ON_EVERY_WORKER(Calls, ValuesArriveBitForBit) {
  for (const uint32_t bits :
       {0x7FC12345U, 0x7F812345U, 0x7F800000U, 0xFF800000U, 0x80000000U, 1U}) {
    const auto value = std::bit_cast<float>(bits);
    EXPECT_EQ(std::bit_cast<uint32_t>(rpc::call<echo_float>(neighbour(), value)), bits);
    const Tensor x = tensor({value});
    EXPECT_TRUE(same_bits(by_name("echo_value", {x}), x));
  }
  EXPECT_EQ(rpc::call<echo_value>(neighbour(), UINT64_MAX).as<uint64_t>(), UINT64_MAX);
  EXPECT_EQ(rpc::call<echo_value>(neighbour(), 5e-324).as<double>(), 5e-324);
  using Nest = std::map<std::string, std::vector<std::optional<std::string>>>;
  const Nest nest{{"", {}}, {"k", {std::string("a\0b", 3), std::nullopt}}};
  EXPECT_EQ(rpc::call<echo_value>(neighbour(), nest).as<Nest>(), nest);

  for (const DType dtype : {DType::boolean, DType::u8, DType::i32, DType::i64, DType::f16,
                            DType::bf16, DType::f32, DType::f64}) {
    const Tensor x = arange(24).view({4, 6}).to(dtype);
    for (const Tensor& sent :
         {x, x.transpose().slice(0, 1, 6, 2), x[1][1], x.slice(0, 0, 0), x[2].expand({3, 6})}) {
      EXPECT_TRUE(same_bits(by_name("echo_value", {sent}), sent));
    }
  }
}

TEST_F(Calls, LongVectorsOfNumbersTakeTheirOwnSizeAndStillConvert) {
  const std::vector<uint8_t> bytes(100'000, 7);
  EXPECT_LT(encode(rpc::Value(bytes)).body.size(), bytes.size() + 100);
  const rpc::Value back = rpc::call<echo_value>(1, bytes);
  EXPECT_EQ(back.as<std::vector<uint8_t>>(), bytes);
  EXPECT_EQ(back.as<std::vector<double>>(), std::vector<double>(bytes.size(), 7));
  EXPECT_ERROR(rpc::Value(std::vector(100, 300)).as<std::vector<uint8_t>>(), TypeError,
               "but got 300");
}

// It needs 16 GiB of memory.
TEST_F(Calls, DISABLED_FiveGibibytesArriveInOneTensor) {
  const Tensor x = arange(int64_t{5} << 27);
  const Tensor back = by_name("echo_value", {x});
  ASSERT_EQ(back.bytes(), x.bytes());
  EXPECT_EQ(std::memcmp(back.raw_data(), x.raw_data(), x.bytes()), 0);
}

/// Each hop first lets `join` get as far as it can on every worker.
void open_gate_later(const std::vector<pid_t>& processes, int hops) {
  await_all_asleep(processes);
  if (hops == 0) {
    rpc::call_async<open_gate>(0);
  } else {
    rpc::call_async<nothing>(neighbour()).then([processes, hops] {
      rpc::call_async<open_gate_later>(neighbour(), processes, hops - 1);
    });
  }
}

const AtStart register_relay([] { rpc::register_function<open_gate_later>("open_gate_later"); });

TEST_F(Calls, JoinWaitsForAllThatIsInFlightAndThenRefusesCalls) {
  rpc::call_async<open_gate_later>(1, worker_processes(), 6);
  EXPECT_THAT(rpc::join(), testing::IsEmpty());
  EXPECT_TRUE(gate_is_open());
  try {
    rpc::call<add>(1, 1, 2);
    ADD_FAILURE() << "it throws nothing";
  } catch (const Error& error) {
    EXPECT_THAT(error.what(), testing::StartsWith("RPC has not been initialized"));
  }
  EXPECT_THAT(rpc::join(), testing::IsEmpty());
}

TEST_F(Calls, ABarrierThatOthersSkipIsAnError) {
  EXPECT_ERROR(rpc::barrier(), NodeError, "worker1 has called join instead");
}

}  // namespace
}  // namespace troupe::test
