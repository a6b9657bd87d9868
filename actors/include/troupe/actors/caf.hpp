#pragma once

// For writing actors. Only this and the headers under caf/ include CAF.

#include "troupe/actors/caf/actor.hpp"
#include "troupe/actors/caf/message.hpp"
