#pragma once

// For writing actors. Only this and the headers under caf/ include CAF. docs/actors.md is the
// manual.

#include "troupe/actors/caf/actor.hpp"
#include "troupe/actors/caf/actor_group.hpp"
#include "troupe/actors/caf/handle.hpp"
#include "troupe/actors/caf/message.hpp"
#include "troupe/actors/caf/supervisor.hpp"
