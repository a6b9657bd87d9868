#pragma once

#include "flags/flags.hpp"
#include "run/save_flags.hpp"

namespace troupe::cli {

void train(const TrainFlags& given, SaveFlags saving);
void plan(const TrainFlags& given);

// Each of these adds a command, with flags of its own.

void add_eval(Program& program);
void add_generate(Program& program);
void add_chat(Program& program);
void add_serve(Program& program);
void add_tokenize(Program& program);
void add_merge(Program& program);
void add_export(Program& program);

}  // namespace troupe::cli
