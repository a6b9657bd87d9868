#include <csignal>
#include <mutex>

#include "rpc/state/objects.hpp"
#include "troupe/tensor/nn.hpp"
#include "workers.hpp"

namespace troupe::test {
namespace {

using Refs = Workers;

/// It can be neither copied nor sent.
class Counter {
 public:
  explicit Counter(int start) : count_(start) {
    if (start < 0) throw std::invalid_argument("a count cannot be negative");
  }

  int add(int step) {
    const std::scoped_lock lock(mutex_);
    return count_ += step;
  }

 private:
  std::mutex mutex_;
  int count_;
};

struct Envelope {
  std::vector<rpc::Ref<Counter>> counters;
  TROUPE_FIELDS(counters)
};

Envelope kept;

void keep(const Envelope& envelope) { kept = envelope; }
int add_to_kept(int step) { return kept.counters.at(0).call<&Counter::add>(step); }
rpc::Ref<Counter> make_counter_on(int rank) { return rpc::create<Counter>(rank, 7); }

/// Passes it on without waiting, and drops it at once.
rpc::Future<int> relay(const rpc::Ref<Counter>& counter, int hops) {
  return hops == 0 ? counter.call_async<&Counter::add>(1)
                   : rpc::call_async<relay>(neighbour(), counter, hops - 1);
}

Tensor slow_ones() {
  await_gate();
  return ones({2});
}

Tensor fetch_it(const rpc::Ref<Tensor>& ref) { return ref.fetch(); }

const AtStart register_refs([] {
  rpc::register_function<fetch_it>("fetch_it");
  rpc::register_function("append", [](std::vector<int>& list) { list.push_back(1); });
  rpc::register_function("consume",
                         [](std::string&& text) { return std::string(std::move(text)); });
  rpc::register_class<Counter, int>("Counter");
  rpc::register_function<&Counter::add>("Counter.add", {"counter", "step"});
  rpc::register_function<keep>("keep");
  rpc::register_function<add_to_kept>("add_to_kept");
  rpc::register_function<make_counter_on>("make_counter_on");
  rpc::register_function<relay>("relay");
  rpc::register_function<slow_ones>("slow_ones");
  rpc::register_class<nn::Linear, int64_t, int64_t>("Linear");
  rpc::register_function<&nn::Module::parameters>("Module.parameters");
});

int64_t objects_on(int rank) { return rpc::call<rpc::census>(rank).objects; }

TEST_ON_EVERY_WORKER(Refs, AreCreatedFetchedAndCalled) {
  const rpc::Ref<Tensor> sum = rpc::remote<add>(neighbour(), ones({2}), 2);
  EXPECT_EQ(sum.owner().rank, neighbour());
  EXPECT_TRUE(same_bits(sum.fetch(), full({2}, 3)));
  EXPECT_TRUE(same_bits(sum.remote<mul>(sum).fetch(), full({2}, 9)));
  EXPECT_TRUE(
      same_bits(rpc::remote(neighbour(), "neg", {sum}).fetch().as<Tensor>(), full({2}, -3)));

  const auto counter = rpc::create<Counter>(neighbour(), 10);
  EXPECT_EQ(counter.call<&Counter::add>(1), 11);
  EXPECT_EQ(counter.call_async<&Counter::add>(2).wait(), 13);
  EXPECT_EQ(rpc::call(counter.owner(), "Counter.add", {counter}, {{"step", 3}}).as<int>(), 16);
  EXPECT_EQ(rpc::create<nn::Linear>(neighbour(), 3, 4).call<&nn::Module::parameters>().size(), 2);

  const Tensor own = zeros({2});
  EXPECT_TRUE(rpc::share(own).local()->is(own));
  EXPECT_EQ(rpc::create<Counter>(rpc::self(), 5).local()->add(1), 6);
}

TEST_F(Refs, MisuseIsNamed) {
  const auto counter = rpc::create<Counter>(1, 0);
  EXPECT_ERROR(counter.local(), TypeError, "belongs to worker1, not to worker0");
  EXPECT_ERROR(rpc::call<&Counter::add>(2, counter, 1), TypeError,
               "belongs to worker1, not to worker2");
  EXPECT_ERROR(rpc::Ref<Tensor>(counter).fetch(), TypeError, "Counter cannot be sent");
  EXPECT_ERROR(rpc::Ref<Counter>(rpc::remote<neg>(1, ones({}))).call<&Counter::add>(1), TypeError,
               "but got a troupe::Tensor");
  EXPECT_ERROR(rpc::Ref<Tensor>().fetch(), Error, "refers to nothing");
  rpc::join();
  EXPECT_ERROR(counter.call<&Counter::add>(1), Error, "RPC has not been initialized");
}

TEST_F(Refs, ACreationErrorShowsOnEveryUse) {
  {
    const auto counter = rpc::create<Counter>(1, -1);
    EXPECT_ERROR(counter.call<&Counter::add>(1), std::invalid_argument, "worker1: 'Counter' threw");
    EXPECT_ERROR(rpc::call<relay>(2, counter, 1), std::invalid_argument, "cannot be negative");
    EXPECT_ERROR(rpc::remote<matmul>(1, ones({2}), ones({3})).fetch(), ShapeError, "worker1");
    EXPECT_ERROR(rpc::remote(1, "absent").fetch(), InputError, "'absent'");
    EXPECT_ERROR(rpc::remote(2, "absent", {ones({2}), counter}).fetch(), InputError, "'absent'");
  }
  EXPECT_TRUE(all_is_released());
}

TEST_F(Refs, UsesOfAnUnfinishedObjectHoldNoThread) {
  const rpc::Ref<Tensor> slow = rpc::remote<slow_ones>(1);
  std::vector<rpc::Future<Tensor>> uses;
  uses.reserve(100);
  for (int i = 0; i < 100; ++i) uses.push_back(slow.call_async<neg>());
  rpc::call<open_gate>(1);
  for (const Tensor& result : rpc::wait_all(uses)) EXPECT_TRUE(same_bits(result, -ones({2})));
}

TEST_F(Refs, CallsThatWaitForAnObjectNeverKeepItFromBeingMade) {
  const rpc::Ref<Tensor> last = rpc::remote<fetch_it>(2, rpc::remote<slow_ones>(1).remote<neg>());
  std::vector<rpc::Future<Tensor>> waiting(40);
  for (auto& call : waiting) call = rpc::call_async<fetch_it>(1, last);
  rpc::ready(0).then([](int) { rpc::call<open_gate>(1); }).wait();
  for (const Tensor& result : rpc::wait_all(waiting)) EXPECT_TRUE(same_bits(result, -ones({2})));
}

TEST_F(Refs, AFunctionChangesTheObjectItselfOrNothing) {
  const auto list = rpc::share(std::vector<int>());
  rpc::call(0, "append", {list});
  EXPECT_EQ(list.fetch().size(), 1);
  EXPECT_ERROR(rpc::call(0, "append", {rpc::share(std::vector<int64_t>())}), TypeError,
               "but got a std::vector<long");
  const auto text = rpc::share(std::string(100, 'x'));
  rpc::call(0, "consume", {text});
  EXPECT_EQ(text.fetch().size(), 100);
}

TEST_F(Refs, AnObjectLivesUntilItsLastHolderDropsIt) {
  rpc::call<keep>(2, Envelope{{rpc::call<make_counter_on>(3, 1)}});
  EXPECT_EQ(rpc::call<add_to_kept>(2, 1), 8);
  EXPECT_EQ(objects_on(1), 1);
  EXPECT_EQ(rpc::call<add_to_kept>(2, 1), 9);
  rpc::call<keep>(2, Envelope{});
  EXPECT_TRUE(all_is_released());
}

TEST_F(Refs, OnesThatRaceAroundTheRingAreNeitherLostNorLeaked) {
  std::vector<rpc::Future<int>> counts;
  counts.reserve(500);
  for (int i = 0; i < 500; ++i) {
    counts.push_back(rpc::call_async<relay>(i / 4 % 4, rpc::create<Counter>(i % 4, i), i % 7));
  }
  for (int i = 0; const int count : rpc::wait_all(counts)) EXPECT_EQ(count, ++i);
  EXPECT_TRUE(all_is_released());
}

TEST_F(Refs, AHoldersDeathFreesWhatOnlyItHeld) {
  std::optional shared = rpc::create<Counter>(1, 0);
  rpc::call<keep>(2, Envelope{{rpc::create<Counter>(1, 0), *shared}});
  EXPECT_EQ(objects_on(1), 2);
  strike(2, SIGKILL);
  EXPECT_TRUE(eventually([] { return objects_on(1) == 1; }));
  EXPECT_EQ(shared->call<&Counter::add>(1), 1);
  shared.reset();
  EXPECT_TRUE(all_is_released());
}

TEST_F(Refs, AnOwnersDeathFailsEveryUse) {
  const rpc::Ref<Tensor> slow = rpc::remote<slow_ones>(3);
  const rpc::Future<Tensor> fetched = slow.fetch_async();
  strike(3, SIGKILL);
  EXPECT_ERROR(fetched.wait(), NodeError, "worker3 is lost");
  EXPECT_ERROR(slow.fetch(), NodeError, "worker3 is lost");
  EXPECT_ERROR(rpc::remote<slow_ones>(3).fetch(), NodeError, "worker3 is lost");
}

// Worker 1 makes the object and passes it to 2, which passes it to 3. Each link keeps its order.
TEST(Objects, LiveUntilTheLastMessageInEveryOrderOfArrival) {
  const auto token = [](rpc::Id hold) { return rpc::Token{0, 1, hold}; };
  std::vector<int> senders{1, 1, 1, 2, 2, 3};
  do {
    int freed = 0;
    rpc::Objects objects({[](rpc::Id) {}, [&](const rpc::AnyFuture&) { ++freed; }});
    std::map<int, std::deque<std::function<void()>>> links{
        {1,
         {[&] { objects.add_hold(token(1), 1); }, [&] { objects.add_hold(token(2), 2); },
          [&] { objects.drop_hold(token(1)); }}},
        {2, {[&] { objects.add_hold(token(3), 3); }, [&] { objects.drop_hold(token(2)); }}},
        {3, {[&] { objects.drop_hold(token(3)); }}}};
    for (const int sender : senders) {
      EXPECT_EQ(freed, 0) << testing::PrintToString(senders);
      links[sender].front()();
      links[sender].pop_front();
    }
    EXPECT_EQ(freed, 1);
    EXPECT_EQ(objects.count(), 0);
  } while (std::ranges::next_permutation(senders).found);
}

TEST(Objects, OneThatItsMakerNeverNamesFailsItsUsers) {
  std::vector<rpc::Id> asked;
  rpc::Objects objects(
      {[&](rpc::Id object) { asked.push_back(object); }, [](const rpc::AnyFuture&) {}});
  const rpc::AnyFuture object = objects.find(5);
  EXPECT_THAT(asked, testing::ElementsAre(5));
  objects.settle(5);
  EXPECT_ERROR(object.result(), NodeError, "the object is gone");
  EXPECT_EQ(objects.count(), 0);
}

}  // namespace
}  // namespace troupe::test
