#pragma once

namespace troupe::pipeline {

/// Registers the host and keeper actors, and the pipeline's messages. Call it once.
void register_host();

}  // namespace troupe::pipeline
