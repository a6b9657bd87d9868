#include "disk.hpp"

#include <algorithm>
#include <ranges>

#include "troupe/tensor/creation.hpp"

namespace troupe::simulator {

pipeline::DriverEvent Disk::perform(const pipeline::DiskCommand& command) {
  const auto error = [](const char* text) { return std::make_exception_ptr(Error(text)); };
  if (const auto* wanted = std::get_if<pipeline::OpenCheckpoint>(&command)) {
    const auto found = checkpoints.find(wanted->steps);
    if (found == checkpoints.end() || found->second.is_damaged) {
      return pipeline::ReadDone{wanted->id, error("it does not match its checksum")};
    }
    open = found->second;
    pipeline::ReadDone opened{.id = wanted->id, .items = open->items};
    for (const int64_t value : open->values)
      opened.spans.push_back({.checksum = std::to_string(value)});
    return opened;
  }
  if (const auto* read = std::get_if<pipeline::ReadItem>(&command)) {
    const int64_t value = open.value().values.at(read->item);
    return pipeline::ReadDone{.id = read->id, .tensor = full({1}, value, DType::i64)};
  }

  const bool discards = std::holds_alternative<pipeline::DiscardDraft>(command);
  if (discards || fillers > 0) {
    draft.reset();
    return pipeline::Written{discards ? nullptr : error("No space left on device")};
  }
  if (const auto* begin = std::get_if<pipeline::BeginDraft>(&command)) {
    draft = {begin->steps, begin->items, begin->sourced,
             std::vector<int64_t>(begin->items.size(), -1), begin->shards};
  } else if (const auto* shard = std::get_if<pipeline::AddShard>(&command)) {
    for (size_t i = 0; draft && i < shard->items.size(); ++i) {
      draft->values.at(shard->items[i]) = std::stoll(shard->checksums.at(i));
    }
  } else if (const auto* append = std::get_if<pipeline::AppendToDraft>(&command)) {
    if (draft) *std::ranges::find(draft->values, -1) = append->elements.item<int64_t>();
  } else if (draft) {
    const int64_t steps = draft->steps;
    const auto previous = std::get<pipeline::PublishDraft>(command).previous;
    checkpoints[steps] = *std::exchange(draft, {});
    std::erase_if(checkpoints, [&](const auto& other) {
      return previous != steps && other.first != steps && other.first != previous;
    });
  }
  return pipeline::Written{};
}

const Disk::Checkpoint* Disk::newest_whole() const {
  for (const auto& [steps, checkpoint] : std::views::reverse(checkpoints)) {
    if (!checkpoint.is_damaged) return &checkpoint;
  }
  return nullptr;
}

}  // namespace troupe::simulator
