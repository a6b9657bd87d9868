#include "checkpoint/scratch.hpp"

#include <cerrno>

#include <fcntl.h>
#include <unistd.h>

#include "troupe/tensor/creation.hpp"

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
  for (int64_t done = 0; done < elements.bytes();) {
    const ssize_t count = ::write(file_.get(), elements.raw_data() + done, elements.bytes() - done);
    if (count < 0) throw Error("cannot write to {}: {}", folder_, system_message(errno));
    done += count;
  }
}

Tensor ScratchCheckpoint::read(size_t item) const {
  const Tensor x = empty(items_[item].shape, items_[item].dtype);
  InputFile(fmt::format("/proc/self/fd/{}", file_.get()))
      .read(starts_[item], std::span(x.raw_data(), x.bytes()));
  return x;
}

}  // namespace troupe::pipeline
