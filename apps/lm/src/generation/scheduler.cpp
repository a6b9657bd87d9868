#include "generation/scheduler.hpp"

#include <set>

#include "troupe/tensor/paged_attention.hpp"

namespace troupe::lm {
namespace {

int64_t common_length(std::span<const int64_t> a, std::span<const int64_t> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

}  // namespace

int64_t SequenceScheduler::Limits::context() const {
  return std::min(positions, std::max(pages, pages_alone) * page_tokens);
}

std::span<const int64_t> SequenceScheduler::Sequence::visible() const {
  const std::span text(request.prompt);
  const int64_t most = request.sliding_context;
  return most > 0 && std::ssize(text) > most ? text.last(most) : text;
}

uint64_t SequenceScheduler::add(Request request) {
  ++last_id_;
  if (request.max_tokens == 0) {
    finished_at_once_.push_back({.sequence = last_id_, .finish = Finish::length});
  } else {
    sequences_.emplace(last_id_, Sequence{std::move(request)});
  }
  return last_id_;
}

void SequenceScheduler::cancel(uint64_t id) {
  if (const auto found = sequences_.find(id); found != sequences_.end()) retire(found);
  std::erase_if(finished_at_once_, [&](const Update& update) { return update.sequence == id; });
}

std::optional<SequenceScheduler::Pass> SequenceScheduler::next_pass(int64_t stages) {
  if (std::ssize(in_flight_) >= stages) return std::nullopt;
  // Even shares keep the stages equally busy.
  const int64_t share = (std::min(std::ssize(sequences_), limits_.sequences) + stages - 1) / stages;
  Pass pass;
  std::vector<uint64_t> drawing;
  for (auto next = sequences_.begin(), end = running_end(); next != end; ++next) {
    auto& [id, sequence] = *next;
    if (std::ssize(pass.group.segments) == share) break;
    // When the group is full, a sequence that has begun to draw still gets its one token in.
    const bool is_one_token = sequence.cached.ids.size() + 1 == sequence.visible().size();
    if (sequence.awaits_token) continue;
    if (std::ssize(pass.ids) >= limits_.group_tokens && !is_one_token) continue;
    if (!find_pages(next)) break;  // It would only take the pages of younger ones away again.
    pass.group.segments.push_back(next_segment(sequence, pass.ids));
    if (sequence.awaits_token) drawing.push_back(id);
  }
  if (pass.ids.empty()) return std::nullopt;
  pass.group.cache_pages = allocator_.cache_pages();
  in_flight_.push_back(std::move(drawing));
  return pass;
}

bool SequenceScheduler::is_long(std::span<const int64_t> text) const {
  return limits_.short_context > 0 && std::ssize(text) > limits_.short_context;
}

SequenceScheduler::Sequences::iterator SequenceScheduler::running_end() {
  return std::next(sequences_.begin(), std::min(std::ssize(sequences_), limits_.sequences));
}

// Only whole pages are shared, since nobody writes to those again. The last token is always
// computed, for its logits.
SequenceScheduler::Cached SequenceScheduler::longest_prefix(std::span<const int64_t> text) {
  Cached best{.is_long = is_long(text)};
  if (!limits_.shares_prefixes) return best;
  const auto consider = [&](const Cached& other) {
    const int64_t pages = common_length(text.first(text.size() - 1), other.ids) / page_tokens;
    if (other.is_long != best.is_long || pages <= std::ssize(best.pages)) return;
    best.ids.assign(text.begin(), text.begin() + pages * page_tokens);
    best.pages.assign(other.pages.begin(), other.pages.begin() + pages);
  };
  std::ranges::for_each(recent_, consider);
  std::for_each(sequences_.begin(), running_end(),
                [&](const auto& entry) { consider(entry.second.cached); });
  return best;
}

/// Gives the sequence pages for all that it sees, or else takes away those that it has.
bool SequenceScheduler::find_pages(Sequences::iterator sequence) {
  const std::span<const int64_t> text = sequence->second.visible();
  Cached& cached = sequence->second.cached;
  if (cached.ids.empty()) {
    cached = longest_prefix(text);
    if (sequence->second.drawn == 0) sequence->second.reused = std::ssize(cached.ids);
  }
  const int64_t missing =
      (std::ssize(text) + page_tokens - 1) / page_tokens - std::ssize(cached.pages);
  while (allocator_.available() < missing && !recent_.empty()) recent_.pop_front();
  if (allocator_.available() < missing) {
    for (auto younger = running_end(); allocator_.available() < missing && --younger != sequence;) {
      younger->second.cached = {};
    }
  }
  if (allocator_.available() < missing && sequence != sequences_.begin()) {
    cached = {};
    return false;
  }
  std::generate_n(std::back_inserter(cached.pages), missing, [this] { return allocator_.take(); });
  return true;
}

/// Appends the segment's tokens to `ids`.
Segment SequenceScheduler::next_segment(Sequence& sequence, Ids& ids) {
  const std::span<const int64_t> text = sequence.visible();
  Cached& cached = sequence.cached;
  const int64_t room = std::max<int64_t>(limits_.group_tokens - std::ssize(ids), 1);
  const int64_t slot = sequence.slot ? *sequence.slot : free_slot();
  sequence.slot = slot;
  Segment segment{.cached = std::ssize(cached.ids),
                  .length = std::min(std::ssize(text) - std::ssize(cached.ids), room),
                  .text_length = std::ssize(text),
                  .slot = slot};
  std::ranges::transform(cached.pages, std::back_inserter(segment.pages),
                         [](const auto& page) { return *page; });
  const auto fresh = text.subspan(segment.cached, segment.length);
  for (Ids* list : {&ids, &cached.ids}) list->insert(list->end(), fresh.begin(), fresh.end());

  sequence.awaits_token = cached.ids.size() == text.size();
  if (sequence.awaits_token) {
    const Request& request = sequence.request;
    segment.draw = {request.sampling, sequence.drawn,
                    request.sampling.has_penalties() ? request.prompt : Ids()};
  }
  return segment;
}

int64_t SequenceScheduler::free_slot() {
  std::set<std::optional<int64_t>> taken;
  std::for_each(sequences_.begin(), running_end(),
                [&](const auto& entry) { taken.insert(entry.second.slot); });
  int64_t slot = 0;
  while (taken.contains(slot)) ++slot;
  return slot;
}

std::vector<Update> SequenceScheduler::receive(const Ids& tokens) {
  const std::vector<uint64_t> drawing = std::move(in_flight_.front());
  in_flight_.pop_front();
  std::vector<Update> updates;
  for (size_t i = 0; i < drawing.size(); ++i) {
    const auto found = sequences_.find(drawing[i]);
    if (found != sequences_.end()) updates.push_back(take_token(found, tokens.at(i)));
  }
  return updates;
}

Update SequenceScheduler::take_token(Sequences::iterator entry, int64_t token) {
  Sequence& sequence = entry->second;
  Request& request = sequence.request;
  Update update{.sequence = entry->first, .reused = sequence.reused};
  sequence.awaits_token = false;
  if (token == no_token) {
    update.finish = Finish::not_finite;
    sequence.cached = {};
  } else {
    update.token = token;
    request.prompt.push_back(token);
    ++sequence.drawn;
    if (std::ranges::count(request.stops, token) > 0) {
      update.finish = Finish::stop;
    } else if (sequence.drawn == request.max_tokens ||
               std::ssize(sequence.visible()) > limits_.context()) {
      update.finish = Finish::length;
    }
  }
  const std::span<const int64_t> text = sequence.visible();
  if (update.finish != Finish::not_yet) {
    retire(entry);
  } else if (text.size() < request.prompt.size() || is_long(text) != sequence.cached.is_long) {
    sequence.cached = {};  // Every token has a new position, or a new rotation.
  }
  return update;
}

// Its whole pages stay, for the next turn of a conversation. They replace those of the turn before.
void SequenceScheduler::retire(Sequences::iterator sequence) {
  Cached cached = std::move(sequence->second.cached);
  sequences_.erase(sequence);
  cached.pages.resize(cached.ids.size() / page_tokens);
  cached.ids.resize(cached.pages.size() * page_tokens);
  if (cached.ids.empty() || !limits_.shares_prefixes) return;
  std::erase_if(recent_, [&](const Cached& earlier) {
    return common_length(earlier.ids, cached.ids) == std::ssize(earlier.ids);
  });
  recent_.push_back(std::move(cached));
  if (std::ssize(recent_) > limits_.sequences) recent_.pop_front();
}

void SequenceScheduler::forget_cache() {
  in_flight_.clear();
  recent_.clear();
  for (auto& [id, sequence] : sequences_) {
    sequence.cached = {};
    sequence.awaits_token = false;
  }
}

}  // namespace troupe::lm
