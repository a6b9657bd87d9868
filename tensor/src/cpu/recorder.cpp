#include "cpu/recorder.hpp"

namespace troupe::cpu {
namespace {

thread_local Recorder* open_recorder = nullptr;

class RecordedTask final : public Recording {
 public:
  explicit RecordedTask(Stream::Task task)
      : task_(std::make_shared<Stream::Task>(std::move(task))) {}

  void replay() override {
    launch([task = task_] { (*task)(); });
  }

 private:
  std::shared_ptr<const Stream::Task> task_;
};

}  // namespace

/// The use of one block by a captured tensor. When the tensor's storage is gone, the block returns
/// to the recorder's free list.
class Recorder::Loan final : public Storage {
 public:
  Loan(std::weak_ptr<Recorder> lender, std::shared_ptr<Storage> block, int64_t bytes)
      : Storage({}, block->data(), bytes), lender_(std::move(lender)), block_(std::move(block)) {}

  ~Loan() override {
    if (const auto lender = lender_.lock()) {
      const std::scoped_lock lock(lender->mutex_);
      lender->free_.emplace(block_->bytes(), block_);
    }
  }

  const std::shared_ptr<Storage>& block() const { return block_; }

 private:
  std::weak_ptr<Recorder> lender_;
  std::shared_ptr<Storage> block_;
};

std::unique_ptr<Recording> Recorder::capture(Pool& pool, const Backend::Work& work) {
  const auto recorder = std::make_shared<Recorder>(pool);
  const UseStream current(recorder);
  open_recorder = recorder.get();
  const std::shared_ptr<void> close(nullptr, [](void*) { open_recorder = nullptr; });
  return std::make_unique<RecordedTask>(recorder->collect(work));
}

Recorder* Recorder::current() { return open_recorder; }

// The smallest free block that fits, unless more than half of it would go to waste.
std::shared_ptr<Storage> Recorder::allocate(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto fit = free_.lower_bound(bytes);
  const bool reuse = fit != free_.end() && fit->first / 2 <= bytes;
  return std::make_shared<Loan>(
      weak_from_this(), reuse ? std::move(free_.extract(fit).mapped()) : pool_->allocate(bytes),
      bytes);
}

Tensor Recorder::unowned(const Tensor& x) {
  if (!x.defined()) return x;
  const auto* loan = dynamic_cast<const Loan*>(x.storage().get());
  return {loan != nullptr ? loan->block() : x.storage(), x.dtype(), x.shape(), x.strides(),
          x.offset()};
}

void Recorder::branch(const Tensor& condition, const Backend::Work& then,
                      const Backend::Work& otherwise) {
  Task first = collect(then);
  Task second = collect(otherwise);
  enqueue([flag = unowned(condition), first = std::move(first), second = std::move(second)] {
    (*flag.data<bool>() ? first : second)();
  });
}

void Recorder::loop(const Tensor& condition, const Backend::Work& body) {
  enqueue([flag = unowned(condition), turn = collect(body)] {
    while (*flag.data<bool>()) turn();
  });
}

void Recorder::refuse(std::string_view action) {
  throw Error("cannot {} while capturing a graph on cpu", action);
}

Stream::Task Recorder::collect(const Backend::Work& work) {
  std::vector<Task> earlier = std::exchange(tasks_, {});
  try {
    work();
  } catch (...) {
    tasks_ = std::move(earlier);
    throw;
  }
  return [tasks = std::exchange(tasks_, std::move(earlier))] {
    for (const Task& task : tasks) task();
  };
}

}  // namespace troupe::cpu
