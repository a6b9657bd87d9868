#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace troupe {

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  /// Gives up ownership: the caller must close the descriptor.
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }
  /// Writes all the bytes. If it cannot, it returns false and `errno` says why.
  [[nodiscard]] bool write(std::span<const std::byte> bytes) const;

 private:
  int fd_;
};

/// A regular file that any thread may read at any position. Failures are `InputError`s that name
/// the file.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }
  /// Both read all that is asked for, or throw.
  void read(int64_t position, std::span<std::byte> into) const;
  std::string read(int64_t position, int64_t bytes) const;

 private:
  std::filesystem::path path_;
  Descriptor fd_;
  int64_t size_ = 0;
};

/// Writes a temporary file, the *draft*, which `commit` syncs and renames to `path`. Without a
/// commit the draft is removed. A killed process leaves its draft, `path`.*.part, for the next
/// `AtomicFile` of that path to remove. Failures are `Error`s that name the file. One thread uses
/// the object at a time, and no call may follow `commit`.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path, unsigned mode = 0666);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// Optional: does the slow part of `commit` ahead of time, and throws if the disk is full.
  void sync();
  void commit();

  /// Removes the drafts of `path` that no process is writing.
  static void remove_drafts(const std::filesystem::path& path);

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path draft_;
  Descriptor fd_;
};

/// Throws an `InputError` now if an `AtomicFile` could not be written there later. It leaves no
/// trace.
void expect_writable(const std::filesystem::path& path);

}  // namespace troupe
