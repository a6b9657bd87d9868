// NCCL in its non-blocking mode. A group is on its stream only once the communicator has been asked
// for its state, as it may be in the real one.

#include <atomic>
#include <cstring>
#include <random>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <fmt/format.h>
#include <nccl.h>

#include "capture.hpp"
#include "exchange.hpp"
#include "settings.hpp"

struct ncclComm {
  std::shared_ptr<troupe::emulator::Rank> rank;
  bool joined = false;
  std::shared_ptr<troupe::emulator::Exchange> grouped;
};

namespace troupe::emulator {
namespace {

thread_local int open_groups = 0;
std::atomic<uint64_t> launches = 0;

/// Calls `f(T{})` with the type that stores `type`.
ncclResult_t with_nccl_type(ncclDataType_t type, const auto& f) {
  // clang-format off
  switch (type) {
    case ncclUint8:    return f(uint8_t{});
    case ncclInt32:    return f(int32_t{});
    case ncclInt64:    return f(int64_t{});
    case ncclFloat16:  return f(__half{});
    case ncclBfloat16: return f(__nv_bfloat16{});
    case ncclFloat32:  return f(float{});
    case ncclFloat64:  return f(double{});
    default:           return ncclInvalidArgument;
  }
  // clang-format on
}

template <class T>
void reduce_terms(ncclRedOp_t operation, std::string& sums, const std::string& terms) {
  using Wide = std::conditional_t<std::is_class_v<T>, float, T>;
  for (size_t i = 0; i < sums.size(); i += sizeof(T)) {
    std::array<T, 2> pair;
    std::memcpy(static_cast<void*>(pair.data()), &sums[i], sizeof(T));
    std::memcpy(static_cast<void*>(&pair[1]), &terms[i], sizeof(T));
    const auto a = static_cast<Wide>(pair[0]);
    const auto b = static_cast<Wide>(pair[1]);
    pair[0] = static_cast<T>(operation == ncclSum ? a + b : std::max(a, b));
    std::memcpy(&sums[i], pair.data(), sizeof(T));
  }
}

ncclResult_t add_transfer(ncclComm_t communicator, cudaStream_t stream, Transfer transfer) {
  const Rank& rank = *communicator->rank;
  if (transfer.sends != Message::Kind::term &&
      (transfer.peer < 0 || transfer.peer >= std::ssize(rank.peers) ||
       transfer.peer == rank.index)) {
    return ncclInvalidArgument;
  }
  auto& grouped = communicator->grouped;
  if (!communicator->joined || (grouped && (open_groups == 0 || grouped->stream != stream))) {
    return ncclInvalidUsage;
  }
  if (!grouped) grouped = std::make_shared<Exchange>(Exchange{communicator->rank, stream});
  grouped->transfers.push_back(std::move(transfer));
  return open_groups > 0 ? ncclSuccess : ncclInProgress;
}

ncclResult_t launch_group(const Lock& lock, const std::shared_ptr<Exchange>& exchange) {
  Operation operation{.name = "an NCCL operation", .exchange = exchange};
  for (const Transfer& transfer : exchange->transfers) {
    operation.accesses.push_back({transfer.data, static_cast<int64_t>(transfer.bytes),
                                  transfer.sends != Message::Kind::data});
    if (transfer.sends != Message::Kind::term) ++exchange->rank->peers[transfer.peer].launched;
  }
  if (++launches == broken_transfer()) exchange->is_broken = exchange->rank->is_broken = true;
  expect_one_order(*exchange->stream);
  const uint64_t before = exchange->stream->issued();
  const cudaError_t status = issue(lock, exchange->stream, std::move(operation));
  exchange->position = exchange->stream->issued();
  if (exchange->position > before) exchange->rank->launched.push_back(exchange.get());
  return status == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t advance(ncclComm& communicator) {
  const Lock lock = lock_machine();
  Rank& rank = *communicator.rank;
  if (!communicator.joined) {
    if (!meet_peers(rank)) return ncclInProgress;
    if (std::ranges::count(rank.peers, rank.device, &Peer::device) > 1) return ncclInvalidUsage;
    communicator.joined = true;
  }
  if (rank.is_broken && reports_broken_transfer()) return ncclRemoteError;
  return communicator.grouped ? launch_group(lock, std::exchange(communicator.grouped, {}))
                              : ncclSuccess;
}

}  // namespace
}  // namespace troupe::emulator

namespace emulator = troupe::emulator;

const char* ncclGetErrorString(ncclResult_t status) {
  if (status == ncclUnhandledCudaError) return emulator::failure();
  if (status == ncclRemoteError) return "a network error";
  return status == ncclInvalidUsage ? "invalid usage" : "invalid argument";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  fmt::format_to(id->internal, "troupe-emulated-nccl-{:x}-{:x}", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->blocking != 0 || rank < 0 || rank >= ranks) return ncclInvalidArgument;
  if (!emulator::may_create("an NCCL communicator")) return ncclUnhandledCudaError;
  const emulator::Lock lock = emulator::lock_machine();
  id.internal[sizeof id.internal - 1] = 0;
  *communicator = new ncclComm{emulator::new_rank(id.internal, rank, ranks)};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  *state = emulator::advance(*communicator);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  const emulator::Lock lock = emulator::lock_machine();
  communicator->rank->aborted = true;
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++emulator::open_groups;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (emulator::open_groups == 0) return ncclInvalidUsage;
  return --emulator::open_groups > 0 ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return emulator::with_nccl_type(type, [&](auto element) {
    return emulator::add_transfer(
        communicator, stream,
        {emulator::Message::Kind::data, peer, const_cast<void*>(data), count * sizeof element});
  });
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return emulator::with_nccl_type(type, [&](auto element) {
    return emulator::add_transfer(
        communicator, stream, {emulator::Message::Kind::ready, peer, data, count * sizeof element});
  });
}

ncclResult_t ncclAllReduce(const void* terms, void* sums, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
  if (terms != sums || (operation != ncclSum && operation != ncclMax)) return ncclInvalidArgument;
  return emulator::with_nccl_type(type, [&]<class T>(T) {
    return emulator::add_transfer(communicator, stream,
                                  {emulator::Message::Kind::term, 0, sums, count * sizeof(T),
                                   std::bind_front(emulator::reduce_terms<T>, operation)});
  });
}
