#include "exchange.hpp"

#include <cstring>

#include <fmt/format.h>
#include <unistd.h>

#include "memory.hpp"

namespace troupe::emulator {
namespace {

using Kind = Message::Kind;

constexpr std::array awaited_kinds{Kind::data, Kind::ready, Kind::term};
constexpr size_t slot(Kind kind) { return static_cast<size_t>(kind); }

/// What the other side sends for its part.
constexpr Kind answer_to(Kind kind) {
  if (kind == Kind::term) return kind;
  return kind == Kind::data ? Kind::ready : Kind::data;
}

auto* const live_ranks = new std::list<std::weak_ptr<Rank>>;

std::vector<std::shared_ptr<Rank>> running_ranks() {
  std::vector<std::shared_ptr<Rank>> ranks;
  for (const auto& weak : *live_ranks) {
    if (auto rank = weak.lock(); rank && !rank->aborted) ranks.push_back(std::move(rank));
  }
  return ranks;
}

std::string socket_name(const Rank& rank, int index) {
  return fmt::format("{}-{}", rank.name, index);
}

/// The started exchange that keeps the next one of `rank` from finishing, if there is one.
const Exchange* obstacle(const Rank& rank) {
  if (rank.aborted || rank.launched.empty()) return nullptr;
  const Exchange& next = *rank.launched.front();
  if (next.id != 0) return &next;
  for (cudaStream_t stream = next.stream; stream != nullptr && !stream->queue.empty();) {
    const Operation& head = stream->queue.front();
    if (head.exchange)
      return head.exchange.get() == &next ? nullptr : obstacle(*head.exchange->rank);
    stream =
        head.awaited != nullptr && head.awaited->done < head.awaited_count ? head.awaited : nullptr;
  }
  return nullptr;
}

void send_probes(const Exchange& blocked, uint64_t origin, uint16_t hops) {
  for (Peer& peer : blocked.rank->peers) {
    for (const Kind kind : awaited_kinds) {
      if (peer.received[slot(kind)] >= peer.expected[slot(kind)]) continue;
      peer.channel.post({{.kind = Kind::probe,
                          .awaited = kind,
                          .hops = hops,
                          .number = peer.expected[slot(kind)],
                          .origin = origin}});
    }
  }
}

void pass_on(const Rank& rank, const Peer& from, const Message::Header& probe) {
  constexpr uint16_t longest_cycle = 16;
  if (from.sent[slot(probe.awaited)] >= probe.number || probe.hops > longest_cycle) return;
  const Exchange* blocked = obstacle(rank);
  if (blocked == nullptr) return;
  if (blocked->id == probe.origin) {
    fail(fmt::format("NCCL is in deadlock: rank {} waits for ranks that wait for it",
                     blocked->rank->index));
  } else {
    send_probes(*blocked, probe.origin, probe.hops + 1);
  }
}

void pump(Rank& rank) {
  for (Peer& peer : rank.peers) {
    if (!peer.channel.is_open()) continue;
    peer.channel.flush();
    while (auto message = peer.channel.take()) {
      const Message::Header& header = message->header;
      if (header.kind == Kind::hello) {
        peer.device = static_cast<int>(header.number);
      } else if (header.kind == Kind::probe) {
        pass_on(rank, peer, header);
      } else {
        ++peer.received[slot(header.kind)];
        peer.inbox[slot(header.kind)].push_back(std::move(message->payload));
      }
    }
  }
}

std::string bytes_of(const Transfer& transfer) {
  return {static_cast<char*>(transfer.data), transfer.bytes};
}

void start(Exchange& exchange) {
  static uint64_t started = 0;
  exchange.id = uint64_t{static_cast<uint32_t>(::getpid())} << 32 | ++started;
  Rank& rank = *exchange.rank;
  for (const Transfer& transfer : exchange.transfers) {
    for (int i = 0; i < std::ssize(rank.peers); ++i) {
      if (transfer.sends == Kind::term ? i == rank.index : i != transfer.peer) continue;
      Peer& peer = rank.peers[i];
      peer.channel.post(
          {{transfer.sends}, transfer.sends == Kind::ready ? "" : bytes_of(transfer)});
      ++peer.sent[slot(transfer.sends)];
      ++peer.expected[slot(answer_to(transfer.sends))];
    }
  }
}

bool is_answered(Peer& peer) {
  return peer.channel.flush() && std::ranges::all_of(awaited_kinds, [&](Kind kind) {
           return peer.received[slot(kind)] >= peer.expected[slot(kind)];
         });
}

void finish(Rank& rank, const Transfer& transfer) {
  const auto answer = [&](int from) {
    auto& inbox = rank.peers[from].inbox[slot(answer_to(transfer.sends))];
    std::string payload = std::move(inbox.front());
    inbox.pop_front();
    if (transfer.sends != Kind::data && payload.size() != transfer.bytes) {
      fail(fmt::format("NCCL's rank {} expects {} bytes, and rank {} sent {}", rank.index,
                       transfer.bytes, from, payload.size()));
      payload.resize(transfer.bytes);
    }
    return payload;
  };
  std::string result;
  if (transfer.sends != Kind::term) {
    result = answer(transfer.peer);
  } else {
    const auto term = [&](int from) {
      return from == rank.index ? bytes_of(transfer) : answer(from);
    };
    // NCCL's order depends on its algorithm and on the topology. Here it depends on the name.
    const size_t ranks = rank.peers.size();
    const size_t first = std::hash<std::string>()(rank.name) % ranks;
    result = term(static_cast<int>(first));
    for (size_t i = 1; i < ranks; ++i)
      transfer.reduce(result, term(static_cast<int>((first + i) % ranks)));
  }
  std::memcpy(transfer.data, result.data(), result.size());
}

}  // namespace

std::shared_ptr<Rank> new_rank(const std::string& name, int index, int ranks) {
  auto rank =
      std::make_shared<Rank>(Rank{.name = name, .index = index, .device = current_device()});
  rank->listener = Channel::listen(socket_name(*rank, index));
  rank->peers = std::vector<Peer>(ranks);
  rank->peers[index].device = rank->device;
  live_ranks->remove_if([](const auto& other) { return other.expired(); });
  live_ranks->push_back(rank);
  return rank;
}

// Each rank calls those below it, and says which it is.
bool meet_peers(Rank& rank) {
  const Message hello{{.kind = Kind::hello,
                       .number = static_cast<uint64_t>(rank.device),
                       .origin = static_cast<uint64_t>(rank.index)}};
  for (int i = 0; i < rank.index; ++i) {
    Channel& channel = rank.peers[i].channel;
    if (channel.is_open()) continue;
    channel = Channel::connect(socket_name(rank, i));
    if (channel.is_open()) channel.post(hello);
  }
  if (Channel caller = rank.listener.accept(); caller.is_open())
    rank.strangers.push_back(std::move(caller));
  for (Channel& stranger : rank.strangers) {
    if (const auto message = stranger.is_open() ? stranger.take() : std::nullopt) {
      Peer& peer = rank.peers.at(message->header.origin);
      peer.device = static_cast<int>(message->header.number);
      peer.channel = std::move(stranger);
      peer.channel.post(hello);
    }
  }
  pump(rank);
  return std::ranges::all_of(rank.peers, [](const Peer& peer) { return peer.device >= 0; });
}

void expect_may_block(std::string_view call) {
  const std::vector<std::shared_ptr<Rank>> ranks = running_ranks();
  for (const auto& late : ranks) {
    for (const auto& early : ranks) {
      if (late->device != current_device() || early->name != late->name ||
          early->peers[late->index].launched <= late->peers[early->index].launched) {
        continue;
      }
      fail(fmt::format("{} on GPU {} may wait for NCCL on GPU {}, which waits for GPU {}", call,
                       late->device, early->device, late->device));
    }
  }
}

void expect_one_order(const CUstream_st& stream) {
  for (const auto& rank : running_ranks()) {
    if (rank->device != stream.device || rank->launched.empty()) continue;
    const Exchange& last = *rank->launched.back();
    pump(*rank);
    if (stream.clock[last.stream->id] >= last.position ||
        (last.id != 0 && std::ranges::all_of(rank->peers, is_answered))) {
      continue;
    }
    fail(fmt::format("NCCL runs on streams {} and {} of GPU {}, and nothing orders them",
                     last.stream->id, stream.id, stream.device));
  }
}

bool make_progress(Exchange& exchange) {
  Rank& rank = *exchange.rank;
  if (rank.aborted || health() != cudaSuccess) {
    for (const Transfer& transfer : exchange.transfers) {
      if (transfer.sends != Kind::data && health() == cudaSuccess)
        poison(transfer.data, transfer.bytes);
    }
    rank.launched.remove(&exchange);
    return true;
  }
  if (rank.launched.front() != &exchange || exchange.is_broken) return false;
  if (exchange.id == 0) start(exchange);
  for (const auto& weak : *live_ranks) {
    if (const auto other = weak.lock()) pump(*other);
  }
  if (!std::ranges::all_of(rank.peers, is_answered)) {
    if (++exchange.polls % 100 == 0) send_probes(exchange, exchange.id, 0);
    return false;
  }
  for (const Transfer& transfer : exchange.transfers) finish(rank, transfer);
  rank.launched.pop_front();
  return true;
}

}  // namespace troupe::emulator
