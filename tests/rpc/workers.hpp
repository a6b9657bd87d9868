#pragma once

// Tests between four real processes, of which the test's own is rank 0.

#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "harness/harness.hpp"
#include "support/expect.hpp"
#include "support/sleepers.hpp"
#include "troupe/actors/rpc.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {

using namespace std::chrono_literals;
using testing::HasSubstr;

class Workers : public testing::Test {
 public:
  ~Workers() override;

 protected:
  /// `mode` goes to the other processes; see `main`.
  explicit Workers(const std::string& mode = "plain", rpc::Options options = {});

  /// Runs a registered test body on all workers at once.
  static void run_everywhere(const std::string& body);
  /// Sends the signal to a worker, which `join` must then report as lost.
  void strike(int rank, int signal);
  /// Whether, in the end, no worker that is left keeps a call, a context or an object.
  bool all_is_released() const;

 private:
  std::vector<int> struck_;
};

/// The rank `steps` after the calling worker's, in a ring.
int neighbour(int steps = 1);

/// Of all the workers, by rank.
std::vector<pid_t> worker_processes();

/// Sets a flag on the worker that runs it, waits for that there, or tells whether it is set.
void open_gate();
void await_gate();
bool gate_is_open();

/// Of the worker that runs it, in bytes.
int64_t peak_tensor_memory();
int64_t heap_memory();

/// Another program of this build.
std::filesystem::path example(const std::string& name);

void register_body(const std::string& name, void (*body)());

/// For registering at namespace scope, as every process of the test program then does.
struct AtStart {
  explicit AtStart(void (*registration)()) noexcept { registration(); }
};

}  // namespace troupe::test

/// A test whose body every worker runs.
#define TEST_ON_EVERY_WORKER(fixture, name)                                    \
  void body_of_##name();                                                       \
  const AtStart register_##name([] { register_body(#name, body_of_##name); }); \
  TEST_F(fixture, name) { run_everywhere(#name); }                             \
  void body_of_##name()
