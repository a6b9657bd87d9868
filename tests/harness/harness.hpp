#pragma once

// All that Troupe's own tests of several processes need.

#include "support/files.hpp"
#include "troupe/testing/gtest.hpp"
