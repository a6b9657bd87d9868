#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "protocol/messages.hpp"
#include "transfer/gpu_links.hpp"

namespace troupe::pipeline {

/// Moves tensors between one stage and the rest of its job. Any thread may call it.
///
///     from   to                           the tensors go
///     CPU    the same stage               as they are
///     CPU    another stage, this process  through a copy, on the receiver's copy stream
///     CPU    another process              inside the message, and then to any GPU by a copy
///     GPU    the same GPU, this process   as they are, with an event to wait for
///     GPU    another GPU, this process    through a peer copy, on the receiver's copy stream
///     GPU    another GPU that NCCL links  over a communicator, after a `TransferHeader`
///     GPU    anywhere else                through host memory, on the sender's download stream
class Router {
 public:
  /// Wraps work of an epoch as a task for a stream. The task keeps the router alive, is skipped if
  /// the epoch has ended, and reports what the work throws, as having happened while doing `what`.
  using Guard =
      std::function<Stream::Task(uint64_t epoch, std::string what, std::function<void()> work)>;

  /// `job` must outlive it.
  Router(Exchange& exchange, const Job& job, int stage, StreamPtr compute, Guard guard);

  /// Called in a task on the compute stream: when what the task has computed will be there.
  Ready mark() const;
  /// `to` is an actor of `stage`, or the driver.
  void send(int stage, const Address& to, TensorMessage message, const Ready& ready);
  /// Makes the tensors of a message from `stage` this stage's own. Adds to `writes` what the
  /// compute stream must wait for before it reads them.
  Tensors receive(int stage, Tensors tensors, const Ready& ready, std::vector<Event>& writes) const;

  /// The next transfers between GPUs, in the order of protocol/transfer_order.hpp. Each is queued
  /// on the link stream once it has been offered and all those before it have.
  void expect(uint64_t epoch, const std::vector<Transfer>& transfers);
  /// Queues part of a sum over the replicas on the link stream, after all that is expected so far.
  /// It is dropped if `epoch` is aborted first.
  void queue_sum(uint64_t epoch, Stream::Task task);
  void receive(const TransferHeader& header);

  /// Whether any of the stage's tensors may cross a communicator. If so, call `watch` every so
  /// often. That tells the peers how far this stage has got, and the driver of a link that is lost.
  bool has_gpu_links() const;
  void watch(uint64_t epoch, double now);

  /// Drops the transfers that are expected, and aborts those under way, so their peers fail too.
  void abort_before(uint64_t epoch);

  GpuLinks& links() { return links_; }
  /// Reads tensors into host memory while the stage computes.
  const StreamPtr& download_stream() const { return download_ ? download_ : copy_; }
  const StreamPtr& copy_stream() const { return copy_; }
  /// Null on the CPU.
  const StreamPtr& link_stream() const { return link_; }

 private:
  Device device() const { return job_->mesh.devices[stage_]; }
  bool is_on_gpu(int stage) const {
    return stage != Wiring::driver && job_->mesh.devices[stage].is_cuda();
  }
  void offer(uint64_t epoch, const Transfer& transfer, std::function<void()> work);
  void queue_offers();
  void report_lost(uint64_t epoch, const Watchdog::Stall& stall) const;
  void send_to_gpu(TransferHeader header, const Event& ready);
  void receive_from_gpu(const TransferHeader& header);

  Exchange* exchange_;
  const Job* job_;
  int stage_;
  Guard guard_;
  StreamPtr compute_, copy_, link_, download_;
  GpuLinks links_;

  std::mutex mutex_;
  uint64_t oldest_epoch_ = 0;
  int sums_ = 0;
  std::deque<Transfer> expected_;
  std::map<Transfer, Stream::Task> offers_;
};

}  // namespace troupe::pipeline
