#include "kernel_calls.hpp"

#include <array>
#include <memory>
#include <set>

#include <boost/context/fiber.hpp>
#include <fmt/format.h>

#include "exchange.hpp"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace troupe::emulator {
namespace {

namespace context = boost::context;

constexpr int lanes = 32;
constexpr int several_threads = -1;

/// Runs a block's threads on fibers. A fiber whose thread ends takes the next, so a kernel without
/// barriers needs only one. None is ever unwound: that would throw, through code that may not.
class BlockRunner {
 public:
  void run_grid(const std::string& name, dim3 blocks, dim3 threads,
                const std::function<void()>& body) {
    name_ = &name;
    body_ = &body;
    gridDim = blocks;
    blockDim = threads;
    count_ = static_cast<int>(threads.x * threads.y);
    for (unsigned block = 0; block < blocks.x && health() == cudaSuccess; ++block) {
      blockIdx = {block, 0, 0};
      run_block();
    }
  }

  int thread() const { return current_->thread; }
  /// Counts barriers and blocks.
  uint64_t phase() const { return phase_; }
  uint64_t first_phase() const { return first_phase_; }

  void barrier() {
    at_barrier_.push_back(current_);
    release_barrier();
    yield();
  }

  unsigned shuffle(unsigned value, int mask) {
    Warp& warp = warps_[thread() / lanes];
    // Two sets of values, since a lane may reach the next shuffle before another has read this one.
    auto& values = warp.values[warp.shuffles % 2];
    values[thread() % lanes] = value;
    warp.waiting.push_back(current_);
    if (warp.waiting.size() == lanes) {
      ++warp.shuffles;
      release(warp.waiting);
    }
    yield();
    return values[(thread() ^ mask) % lanes];
  }

  [[noreturn]] void abandon(std::string_view reason) {
    fail(fmt::format("in {}, thread {} of block {} {}", *name_, thread(), blockIdx.x, reason));
    while (true) yield();
  }

 private:
  struct Fiber {
    context::fiber resumption;
    int thread = 0;
    uint3 index{};
  };

  struct Warp {
    std::array<std::array<unsigned, lanes>, 2> values;
    unsigned shuffles = 0;
    std::vector<Fiber*> waiting;
  };

  void run_block() {
    first_phase_ = ++phase_;
    started_ = ended_ = 0;
    next_index_ = {};
    while (ended_ < count_ && health() == cudaSuccess) {
      if (ready_.empty() && started_ == count_) {
        fail(fmt::format("in {}, threads wait at a barrier or shuffle that others never reach",
                         *name_));
      } else {
        resume(next_fiber());
      }
    }
    if (ended_ == count_) return;
    ready_.clear();
    at_barrier_.clear();
    for (Warp& warp : warps_) warp.waiting.clear();
  }

  Fiber* next_fiber() {
    if (ready_.empty() && idle_.empty()) {
      idle_.push_back(&fibers_.emplace_back());
      idle_.back()->resumption =
          context::fiber([this](context::fiber&& scheduler) -> context::fiber {
            scheduler_ = std::move(scheduler);
            while (true) take_threads();
          });
    }
    std::vector<Fiber*>& from = ready_.empty() ? idle_ : ready_;
    Fiber* fiber = from.back();
    from.pop_back();
    return fiber;
  }

  void take_threads() {
    while (started_ < count_) {
      current_->thread = started_++;
      threadIdx = current_->index = next_index_;
      if (++next_index_.x == blockDim.x) next_index_ = {0, next_index_.y + 1, 0};
      (*body_)();
      ++ended_;
      release_barrier();
    }
    idle_.push_back(current_);
    yield();
  }

  void resume(Fiber* fiber) {
    current_ = fiber;
    threadIdx = fiber->index;
    fiber->resumption = std::move(fiber->resumption).resume();
  }

  void yield() { scheduler_ = std::move(scheduler_).resume(); }

  void release(std::vector<Fiber*>& waiting) {
    ready_.insert(ready_.end(), waiting.begin(), waiting.end());
    waiting.clear();
  }

  // As on a GPU, threads that have ended count as there.
  void release_barrier() {
    if (at_barrier_.empty() || std::ssize(at_barrier_) + ended_ < count_) return;
    ++phase_;
    release(at_barrier_);
  }

  const std::string* name_ = nullptr;
  const std::function<void()>* body_ = nullptr;
  int count_ = 0, started_ = 0, ended_ = 0;
  uint3 next_index_{};
  uint64_t phase_ = 0, first_phase_ = 0;

  context::fiber scheduler_;
  Fiber* current_ = nullptr;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_, ready_, at_barrier_;
  std::array<Warp, 1024 / lanes> warps_{};
};

BlockRunner* const runner = new BlockRunner;

}  // namespace

cudaError_t launch_kernel(const std::string& name, cudaStream_t stream, dim3 blocks, dim3 threads,
                          std::vector<Access> accesses, std::function<void()> thread) {
  const unsigned count = threads.x * threads.y;
  if (blocks.x == 0 || blocks.y * blocks.z * threads.z != 1 || count == 0 || count > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  const Lock lock = lock_machine();
  static auto* const loaded = new std::set<std::pair<int, std::string>>;
  if (loaded->emplace(current_device(), name).second) expect_may_block("loading a kernel");
  return issue(lock, stream, {name, std::move(accesses), [=, thread = std::move(thread)] {
                                runner->run_grid(name, blocks, threads, thread);
                              }});
}

void overrun(int64_t index, int64_t size) {
  runner->abandon(fmt::format("overruns {} elements with the index {}", size, index));
}

void SharedHistory::note(bool writes) {
  const auto by_another = [](const Touch& touch) {
    return touch.phase == runner->phase() && touch.thread != runner->thread();
  };
  if (by_another(write_) || (writes && by_another(read_)) ||
      (!writes && write_.phase < runner->first_phase())) {
    runner->abandon("uses shared memory that no __syncthreads has made ready for it");
  }
  Touch& touch = writes ? write_ : read_;
  touch = {runner->phase(), by_another(touch) ? several_threads : runner->thread()};
}

}  // namespace troupe::emulator

void __syncthreads() { troupe::emulator::runner->barrier(); }

unsigned __shfl_xor_sync(unsigned lanes, unsigned value, int mask) {
  if (lanes != ~0U) troupe::emulator::runner->abandon("shuffles within part of a warp");
  return troupe::emulator::runner->shuffle(value, mask);
}
