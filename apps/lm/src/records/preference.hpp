#pragma once

// Rows that rank two answers to one prompt.

#include <array>
#include <optional>

#include "records/record_encoder.hpp"

namespace troupe::lm {

/// The records with the chosen and with the rejected answer; empty if the row ranks nothing. Throws
/// as `parse_record` does, and for a row with only one of the two keys.
std::optional<std::array<Record, 2>> parse_preference(const Row& row, const Columns& columns);

/// Labels each from the first token in which the two differ, to its end. What they share would add
/// the same to both log-probabilities. A pair with nothing to compare gets no labels, and a remark.
std::array<EncodedRecord, 2> encode_preference(const std::array<Record, 2>& records,
                                               RecordEncoder& encoder);

}  // namespace troupe::lm
