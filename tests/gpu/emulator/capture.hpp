#pragma once

#include <string_view>

#include "machine.hpp"

namespace troupe::emulator {

cudaError_t add_to_capture(cudaStream_t stream, Operation operation);

/// For a call that a capturing stream does not allow. The capture will end with an error.
cudaError_t spoil_capture(cudaStream_t stream);

/// For a call that allocates, asks or waits. Unless the calling thread has relaxed its mode, this
/// spoils the captures that it has begun.
cudaError_t refuse_in_capture();

/// For a library that makes a handle or a plan. Fails if the calling thread is capturing.
bool may_create(std::string_view what);

/// For a library that runs a plan, and may set itself up at a plan's first run. Fails if that run
/// is captured.
void note_run(bool& has_run, std::string_view what, cudaStream_t stream);

}  // namespace troupe::emulator
