// NCCL in its non-blocking mode, the only one in which another thread may abort a communicator that
// waits for its peers. A call then returns at once, and is polled until it has taken effect.

#include "communicator.hpp"

#include <atomic>
#include <chrono>
#include <cstring>
#include <optional>
#include <thread>

#include <nccl.h>

#include "nccl_network.hpp"
#include "queue.hpp"
#include "scopes.hpp"
#include "work.hpp"

namespace troupe::gpu {
namespace {

void check_nccl(ncclResult_t status, std::string_view operation) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  throw Error("{}: NCCL failed: {}; NCCL_DEBUG=WARN shows more", operation,
              ncclGetErrorString(status));
}

struct NcclOperation {
  enum class Kind : uint8_t { send, receive };

  Kind kind;
  Tensor tensor;
  int peer = 0;
};

/// The state of one rank, shared with the tasks that a stream has yet to run.
class NcclRank {
 public:
  NcclRank(Device device, ncclUniqueId id, int rank, int ranks)
      : device_(device), id_(id), rank_(rank), ranks_(ranks) {}

  void join() {
    const UseDevice use(device_.index);
    const std::scoped_lock lock(mutex_);
    expect_alive("joining");
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.maxCTAs = 4;  // A receive is posted early, and each of its blocks spins on a whole SM.
    check_nccl(ncclCommInitRankConfig(&communicator_, ranks_, id_, rank_, &config), "joining");
    settle("joining", std::chrono::milliseconds(1));
    expect_alive("joining");
  }

  /// Does nothing after `abort`, so that the stream stays usable.
  void issue(const std::vector<NcclOperation>& operations) {
    Queue::current(device_).expect_live("communicating");
    Work work(device_);
    std::vector<void*> addresses;
    addresses.reserve(operations.size());
    for (const NcclOperation& operation : operations) {
      addresses.push_back(operation.kind == NcclOperation::Kind::send
                              ? const_cast<std::byte*>(work.reads<std::byte>(operation.tensor).data)
                              : work.writes<std::byte>(operation.tensor).data);
    }
    const std::scoped_lock lock(mutex_);
    if (aborted_) return;
    if (communicator_ == nullptr) throw Error("communicating: call join() first");
    check_nccl(ncclGroupStart(), "communicating");
    ncclResult_t status = ncclSuccess;
    for (size_t i = 0; i < operations.size() && (status == ncclSuccess || status == ncclInProgress);
         ++i) {
      status = add(operations[i], addresses[i], work.stream());
    }
    const ncclResult_t ended = ncclGroupEnd();
    check_nccl(status, "communicating");
    check_nccl(ended, "communicating");
    // Until the call has taken effect, the kernel is not on the stream, and later work would
    // overtake it.
    settle("communicating", std::chrono::microseconds(20));
  }

  void abort() {
    aborted_ = true;  // Makes `settle` return, which releases the lock.
    const std::scoped_lock lock(mutex_);
    if (ncclComm_t communicator = std::exchange(communicator_, nullptr)) {
      release_on(device_.index, [=] { ncclCommAbort(communicator); });
    }
  }

  // A thread that holds the lock is in `settle`, and finds any error there.
  void check() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || communicator_ == nullptr) return;
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(communicator_, &state), "communicating");
    check_nccl(state, "communicating");
  }

  void expect_alive(std::string_view operation) const {
    if (aborted_) throw Error("{}: the communicator was aborted", operation);
  }

 private:
  ncclResult_t add(const NcclOperation& operation, void* data, cudaStream_t stream) const {
    const Tensor& x = operation.tensor;
    return operation.kind == NcclOperation::Kind::send
               ? ncclSend(data, x.bytes(), ncclUint8, operation.peer, communicator_, stream)
               : ncclRecv(data, x.bytes(), ncclUint8, operation.peer, communicator_, stream);
  }

  void settle(std::string_view operation, std::chrono::microseconds pause) const {
    for (ncclResult_t state = ncclInProgress; !aborted_; std::this_thread::sleep_for(pause)) {
      check_nccl(ncclCommGetAsyncError(communicator_, &state), operation);
      check_nccl(state, operation);
      if (state == ncclSuccess) return;
    }
  }

  Device device_;
  ncclUniqueId id_;
  int rank_, ranks_;
  std::atomic<bool> aborted_ = false;
  std::mutex mutex_;
  ncclComm_t communicator_ = nullptr;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Device device, ncclUniqueId id, int rank, int ranks)
      : device_(device), rank_(std::make_shared<NcclRank>(device, id, rank, ranks)) {}
  ~NcclCommunicator() override { rank_->abort(); }

  void join() override { rank_->join(); }
  void check() override { rank_->check(); }
  void abort() override { rank_->abort(); }
  void send(const Tensor& x, int peer) override { add({NcclOperation::Kind::send, x, peer}); }
  void receive(const Tensor& out, int peer) override {
    add({NcclOperation::Kind::receive, out, peer});
  }

  // NCCL's groups belong to a thread, and the stream may run its tasks on another thread. So a
  // group's operations are collected here, and issued in one task.
  void group(const std::function<void()>& issue) override {
    if (group_) return issue();  // NOLINT(readability-avoid-return-with-void-value)
    group_.emplace();
    try {
      issue();
    } catch (...) {
      group_.reset();
      throw;
    }
    launch(device_, [rank = rank_, all = *std::exchange(group_, {})] { rank->issue(all); });
  }

 private:
  void add(const NcclOperation& operation) {
    rank_->expect_alive("communicating");
    const Tensor& x = operation.tensor;
    if (x.device() != device_ || !x.is_contiguous()) {
      throw Error("communicating: the tensor {} on {} must be contiguous and on {}", x.shape(),
                  x.device(), device_);
    }
    group([&] { group_->push_back(operation); });
  }

  Device device_;
  std::shared_ptr<NcclRank> rank_;
  std::optional<std::vector<NcclOperation>> group_;
};

}  // namespace

std::string new_communicator_id() {
  confine_nccl();
  ncclUniqueId id;
  check_nccl(ncclGetUniqueId(&id), "naming a communicator");
  return {id.internal, sizeof id.internal};
}

std::unique_ptr<Communicator> new_communicator(Device device, const std::string& id, int rank,
                                               int ranks) {
  confine_nccl();
  ncclUniqueId decoded;
  if (id.size() != sizeof decoded.internal) {
    throw Error("a communicator's id has {} bytes, not {}", sizeof decoded.internal, id.size());
  }
  if (rank < 0 || rank >= ranks) throw Error("a communicator of {} has no rank {}", ranks, rank);
  std::ranges::copy(id, decoded.internal);
  return std::make_unique<NcclCommunicator>(device, decoded, rank, ranks);
}

}  // namespace troupe::gpu
