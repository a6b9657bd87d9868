#include "stage/snapshot.hpp"

#include <cerrno>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "partition/stage_weights.hpp"
#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::pipeline {

void Snapshot::take(uint64_t id, std::vector<StateItem> items, Tensors tensors) {
  const std::scoped_lock lock(mutex_);
  id_ = id;
  items_ = std::move(items);
  tensors_ = std::move(tensors);
}

Tensor Snapshot::read(const ReadChunk& request) {
  const auto& [snapshot, number, item, first, count] = request;
  const std::scoped_lock lock(mutex_);
  if (snapshot != id_) return {};
  Tensor& x = tensors_.at(item);
  const int64_t elements = items_[item].shape.product();
  // A matrix may have gaps between its rows.
  const Tensor rows = x.is_contiguous() ? x.view({x.numel()}) : x;
  const int64_t width = elements / rows.size(0);
  const Tensor part = host_copy(rows.slice(0, first / width, (first + count + width - 1) / width),
                                items_[item].dtype);
  if (first + count == elements) x = {};
  return part.view({part.numel()}).narrow(0, first % width, count);
}

StateItem Snapshot::item(size_t index) {
  const std::scoped_lock lock(mutex_);
  return items_.at(index);
}

// The driver has made the file under a random name, so opening it shows that the folder is shared.
void Snapshot::write(const WriteShard& request, const std::function<void(ShardWritten)>& report,
                     const std::function<void()>& check) try {
  const Descriptor file(
      ::open(request.path.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode) ||
      status.st_size > 0) {
    report({.result = ShardWritten::Result::unseen});
    return;
  }
  std::vector<std::string> checksums;
  const auto append = [&](size_t index) {
    const StateItem wanted = item(index);
    const int64_t per_chunk = (1 << 20) / size_of(wanted.dtype);
    Checksum checksum;
    for (int64_t first = 0; first < wanted.shape.product(); first += per_chunk) {
      check();
      const int64_t count = std::min(per_chunk, wanted.shape.product() - first);
      const Tensor elements = read({request.snapshot, 0, index, first, count});
      const std::span bytes(elements.raw_data(), elements.bytes());
      checksum.add(bytes);
      if (!file.write(bytes)) throw Error(system_message(errno));
    }
    checksums.push_back(checksum.text());
  };
  std::ranges::for_each(std::span(request.items).first(request.unfrozen), append);
  report({.result = ShardWritten::Result::read});
  std::ranges::for_each(std::span(request.items).subspan(request.unfrozen), append);
  if (::fsync(file.get()) != 0) throw Error(system_message(errno));
  report({.result = ShardWritten::Result::synced, .checksums = std::move(checksums)});
} catch (...) {
  report({.result = ShardWritten::Result::failed,
          .cause = fmt::format("cannot write {}: {}", request.path, current_error())});
}

}  // namespace troupe::pipeline
