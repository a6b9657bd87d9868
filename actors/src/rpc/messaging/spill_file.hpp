#pragma once

#include <atomic>
#include <filesystem>
#include <vector>

#include "rpc/protocol/messages.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::rpc {

/// Keeps messages that wait to be sent out of memory. The file has no name, so it ends with its
/// process. Any thread may call it; failures are `Error`s.
class SpillFile {
 public:
  /// Where one payload's bytes are.
  struct Extent {
    struct Layout {
      Shape shape;
      DType dtype = DType::f32;
      bool requires_grad = false;
    };

    int64_t position = 0;
    int64_t body_bytes = 0;
    std::vector<Layout> tensors;
  };

  explicit SpillFile(std::filesystem::path folder);

  /// Moves the body and the tensors of a packed payload into the file.
  Extent write(Payload& payload);
  /// Moves them back, and frees their room.
  void read(const Extent& extent, Payload& payload) const;

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path folder_;
  Descriptor file_;
  std::atomic<int64_t> end_ = 0;
};

}  // namespace troupe::rpc
