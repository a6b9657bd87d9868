#pragma once

// For writing actors. This, with its two parts, is the only public header that includes CAF.

#include "troupe/actors/caf/actor.hpp"
#include "troupe/actors/caf/exchange.hpp"
