#include "checkpoint/scratch.hpp"

#include <cerrno>

#include <fcntl.h>
#include <unistd.h>

namespace troupe::pipeline {

ScratchCheckpoint::ScratchCheckpoint(std::vector<StateItem> items)
    : items_(std::move(items)), folder_(std::filesystem::temp_directory_path()) {
  for (const StateItem& item : items_) starts_.push_back(starts_.back() + item.bytes());
  std::string name = folder_ + "/troupe-XXXXXX";
  file_ = Descriptor(::mkostemp(name.data(), O_CLOEXEC));
  if (!file_) throw Error("cannot write to {}: {}", folder_, system_message(errno));
  ::unlink(name.c_str());
}

void ScratchCheckpoint::append(const Tensor& elements) {
  if (!file_.write(std::span(elements.raw_data(), elements.bytes()))) {
    throw Error("cannot write to {}: {}", folder_, system_message(errno));
  }
}

LazyTensor ScratchCheckpoint::tensor(size_t item) const {
  const auto file = std::make_shared<const InputFile>(fmt::format("/proc/self/fd/{}", file_.get()));
  return lazy_rows(items_[item].shape, items_[item].dtype, file, starts_[item]);
}

}  // namespace troupe::pipeline
