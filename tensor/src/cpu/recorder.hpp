#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cpu/pool.hpp"
#include "troupe/tensor/backend.hpp"

namespace troupe::cpu {

/// Captures kernels on the CPU: a stream that keeps its tasks instead of running them, and plans
/// their memory. Recorded kernels hold blocks rather than tensors, so a block whose tensors are
/// gone can serve a later kernel, and a replay needs as little memory as running the work would.
class Recorder final : public Stream, public std::enable_shared_from_this<Recorder> {
 public:
  static std::unique_ptr<Recording> capture(Pool& pool, const Backend::Work& work);
  /// Null unless the calling thread is in `capture`.
  static Recorder* current();

  explicit Recorder(Pool& pool) : pool_(&pool) {}

  std::shared_ptr<Storage> allocate(int64_t bytes);
  /// The same elements, in a handle that does not keep their block from being reused by later
  /// kernels of the capture.
  static Tensor unowned(const Tensor& x);

  void branch(const Tensor& condition, const Backend::Work& then, const Backend::Work& otherwise);
  void loop(const Tensor& condition, const Backend::Work& body);

  Device device() const override { return {}; }
  bool runs_inline() const override { return false; }
  void enqueue(Task task) override { tasks_.push_back(std::move(task)); }
  Event record() override { refuse("record an event"); }
  void wait(const Event& /*event*/) override { refuse("wait for an event"); }
  void synchronize() override { refuse("synchronize"); }

 private:
  class Loan;

  [[noreturn]] static void refuse(std::string_view action);
  /// All that `work` launches, as one task.
  Task collect(const Backend::Work& work);

  Pool* pool_;
  std::vector<Task> tasks_;
  std::mutex mutex_;                                       // Any thread may drop a tensor.
  std::multimap<int64_t, std::shared_ptr<Storage>> free_;  // By size.
};

}  // namespace troupe::cpu
