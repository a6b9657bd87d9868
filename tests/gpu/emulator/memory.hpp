#pragma once

#include <string_view>

#include "machine.hpp"

namespace troupe::emulator {

/// Fails unless the bytes lie in one allocation that the stream's device can reach, and every
/// earlier access that they conflict with is ordered before the stream's latest operation.
void check_access(const CUstream_st& stream, std::string_view operation, const Access& access);

/// Fills with bytes that are NaN in every floating-point type.
void poison(void* data, size_t bytes);

}  // namespace troupe::emulator
