#pragma once

// What the commands say about the data that they have read.

#include <string>
#include <vector>

#include "troupe/lm/samples.hpp"

namespace troupe::cli {

/// Which files were read, in which form, and what the user should know about them.
std::vector<std::string> describe_corpus(const lm::Corpus& corpus, const lm::TextFormat& format);

/// Only what the user should know: records that were left out or are odd.
std::vector<std::string> describe_remarks(const lm::Corpus& corpus);

/// How many samples and tokens there are, what share is learned, and which records did not fit.
std::vector<std::string> describe_samples(const lm::Samples& samples, const lm::Corpus& corpus,
                                          const lm::SampleLengths& lengths);

/// A line for each thing that the chat template leaves out, and that a model would need.
std::vector<std::string> describe_omissions(const lm::Corpus& corpus);

/// The files that were read, with their formats.
std::string describe_files(const lm::Corpus& corpus);

/// Throws an `InputError` with the cause, if there are no samples because every record was left
/// out.
void expect_records_to_learn(const lm::Samples& samples, const lm::Corpus& corpus,
                             const lm::SampleLengths& lengths);

}  // namespace troupe::cli
