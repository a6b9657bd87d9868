#pragma once

#include <string>

#include "history.hpp"
#include "usage.hpp"

namespace troupe::cli {

/// Any of these may hold a user's text.
struct ReportText {
  std::string title;
  std::string subject;  ///< What was trained, and on what.
  std::string outcome;  ///< How the run ended.
  std::string settings;
};

/// One page that needs no other file and runs no script.
std::string report_page(const ReportText& text, const History& history, const Usage& usage);

}  // namespace troupe::cli
