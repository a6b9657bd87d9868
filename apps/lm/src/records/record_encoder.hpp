#pragma once

#include <optional>
#include <string>
#include <vector>

#include "chat/encoder.hpp"
#include "records/record.hpp"

namespace troupe::lm {

struct EncodedRecord {
  Ids ids;
  Ids labels;  ///< Each id where the loss covers it, and otherwise `ignore_index`.
  std::vector<std::string> remarks, omissions;  ///< As in `DataSummary`.
};

/// Turns records of any form into ids and labels.
class RecordEncoder {
 public:
  /// `format` must outlive it.
  explicit RecordEncoder(const TextFormat& format) : format_(&format) {}

  EncodedRecord encode(const Record& record);

 private:
  EncodedRecord encode_text(const std::string& text) const;
  EncodedRecord encode_completion(const Record& record) const;
  EncodedRecord encode_conversation(const Conversation& conversation);

  const TextFormat* format_;
  std::optional<ChatEncoder> chat_;  // A template is not run until there is a conversation.
};

}  // namespace troupe::lm
