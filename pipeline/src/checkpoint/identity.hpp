#pragma once

// What a run must share with the checkpoint that it resumes.

#include <filesystem>

#include "checkpoint/folder.hpp"
#include "protocol/job.hpp"

namespace troupe::pipeline {

/// `given`, with the job's own facts where it has none of that name.
Facts identity_of(const Job& job, Facts given);

// These throw a `ChangedRun` that names the first difference. A fact that only one side has is
// none.

void expect_same_facts(const std::filesystem::path& checkpoint, const Facts& then,
                       const Facts& now);
void expect_same_tensors(const Checkpoint& checkpoint, const Inventory& inventory);

}  // namespace troupe::pipeline
