#pragma once

// Remote calls, remote references and distributed autograd. docs/rpc.md is the manual.

#include "troupe/actors/rpc/call.hpp"
#include "troupe/actors/rpc/context.hpp"
#include "troupe/actors/rpc/errors.hpp"
#include "troupe/actors/rpc/function.hpp"
#include "troupe/actors/rpc/future.hpp"
#include "troupe/actors/rpc/group.hpp"
#include "troupe/actors/rpc/optimizer.hpp"
#include "troupe/actors/rpc/ref.hpp"
#include "troupe/actors/rpc/value.hpp"
