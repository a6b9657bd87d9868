#include "network.hpp"

namespace troupe::test {

Network::End* Network::open_end(NodeId own, NodeId other) {
  const auto found = ends_.find({own, other});
  return found != ends_.end() && found->second.is_open ? &found->second : nullptr;
}

std::vector<NodeId> Network::peers_of(NodeId node) const {
  std::vector<NodeId> peers;
  for (const auto& [link, end] : ends_) {
    if (link.first == node) peers.push_back(link.second);
  }
  return peers;
}

void Network::connect(NodeId from, NodeId to) {
  if (open_end(from, to) != nullptr) return;
  if (unreachable_.contains(from) || unreachable_.contains(to) || ends_.contains({from, to}))
    throw NodeError("cannot reach node {}", to);
  ends_[{from, to}] = ends_[{to, from}] = {};
}

void Network::send(NodeId from, NodeId to, caf::message message) {
  End* end = open_end(from, to);
  if (end == nullptr) return;
  end->last_arrival =
      std::max(end->last_arrival, timeline_->now() + timeline_->draw_delay(latency_));
  timeline_->post(end->last_arrival, [=, this, message = std::move(message)]() mutable {
    if (timeline_->now() < end->cutoff && open_end(to, from) != nullptr)
      deliver_(to, std::move(message));
  });
}

void Network::watch(NodeId from, NodeId to) {
  if (End* end = open_end(from, to)) {
    end->is_watched = true;
  } else if (from != to) {
    deliver_(from, caf::make_message(NodeLost{to, "there is no link to it"}));
  }
}

void Network::close_end(NodeId own, NodeId other, const std::string& cause) {
  End* end = open_end(own, other);
  if (end == nullptr) return;
  end->is_open = false;
  if (end->is_watched) deliver_(own, caf::make_message(NodeLost{other, cause}));
}

void Network::disconnect(NodeId from, NodeId to, const std::string& cause) {
  const End* end = open_end(from, to);
  if (end == nullptr) return;
  close_end(from, to, cause);
  if (end->cutoff <= timeline_->now()) return;  // The link is silent.
  timeline_->post(std::max(end->last_arrival, timeline_->now() + timeline_->draw_delay(latency_)),
                  [=, this] { close_end(to, from, "its connection closed"); });
}

void Network::remove(NodeId node, bool is_killed) {
  unreachable_.insert(node);
  for (const NodeId peer : peers_of(node)) {
    rpc::Time& cutoff = ends_.at({node, peer}).cutoff;
    if (is_killed) cutoff = std::min(cutoff, timeline_->now() + timeline_->draw_delay(latency_));
    disconnect(node, peer, "the process has ended");
  }
}

void Network::silence(NodeId one, NodeId other) {
  if (!ends_.contains({one, other})) return;
  for (const auto& link : {std::pair(one, other), std::pair(other, one)}) {
    rpc::Time& cutoff = ends_.at(link).cutoff;
    cutoff = std::min(cutoff, timeline_->now());
    timeline_->post(timeline_->now() + patience_ + timeline_->draw_delay(patience_ / 10),
                    [this, link] { close_end(link.first, link.second, "it did not answer"); });
  }
}

void Network::isolate(NodeId node) {
  unreachable_.insert(node);
  for (const NodeId peer : peers_of(node)) silence(node, peer);
}

}  // namespace troupe::test
