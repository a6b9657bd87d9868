#pragma once

// A template is a program that came with a download. These limits bound its time, its memory and
// its use of the stack.

#include <cstddef>
#include <cstdint>
#include <memory>

namespace troupe::lm::jinja {

inline constexpr size_t max_source_bytes = 1 << 20;
/// Blocks, brackets and operators within one another.
inline constexpr int max_syntax_depth = 100;
/// Lists and dicts within one another.
inline constexpr int max_value_depth = 100;
/// Statements and expressions in progress, through all macro calls. This is the call depth's limit.
inline constexpr int max_evaluation_depth = 600;
/// The output, and any one string.
inline constexpr size_t max_text_bytes = 64 << 20;
/// All the values that are alive at one time.
inline constexpr size_t max_memory_bytes = 512 << 20;
/// The same as in Jinja2's sandbox.
inline constexpr int64_t max_range_length = 100'000;

// A step is a statement, an expression, or an element or character that an operation visits. The
// allowance grows with the variables, because published templates take time quadratic in the number
// of messages, and a runaway template should still fail at once on a short conversation.
inline constexpr size_t base_steps = 1 << 21;
inline constexpr size_t steps_per_input_value = 1 << 15;
inline constexpr size_t steps_per_input_byte = 64;
inline constexpr size_t max_steps = 1 << 30;
/// Copying or searching is this much cheaper than a step.
inline constexpr size_t bytes_per_step = 64;

struct Budget {
  size_t steps = 0;
  size_t allowed_steps = 0;
  size_t memory = 0;
};

/// The budget of the rendering that this thread is doing. No value outlives its rendering.
inline thread_local constinit Budget budget;

[[noreturn]] void fail_on_steps();

inline void spend(size_t steps) {
  budget.steps += steps;
  if (budget.steps > budget.allowed_steps) fail_on_steps();
}

inline void spend_on_bytes(size_t bytes) { spend(1 + bytes / bytes_per_step); }

void claim_memory(size_t bytes);
inline void release_memory(size_t bytes) { budget.memory -= bytes; }

/// An allocator that draws on the budget.
template <class T>
struct Metered {
  using value_type = T;
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a deque also allocates pointers.
  static constexpr size_t element_bytes = sizeof(T);

  Metered() = default;
  template <class Other>
  explicit Metered(const Metered<Other>&) {}

  T* allocate(size_t count) {
    spend(count);
    claim_memory(count * element_bytes);
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* pointer, size_t count) {
    release_memory(count * element_bytes);
    std::allocator<T>().deallocate(pointer, count);
  }
  bool operator==(const Metered&) const = default;
};

}  // namespace troupe::lm::jinja
