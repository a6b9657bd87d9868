#pragma once

namespace troupe::pipeline {

/// Registers the host actor and the pipeline's messages. Call it once.
void register_host();

}  // namespace troupe::pipeline
