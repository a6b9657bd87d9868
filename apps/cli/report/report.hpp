#pragma once

#include <string>

#include "report/history.hpp"
#include "report/usage.hpp"

namespace troupe::cli {

/// Any of these may hold a user's text.
struct ReportText {
  std::string title;
  std::string subject;  ///< What was trained, and on what.
  std::string outcome;  ///< How the run ended.
  std::string settings;
  /// The run's page from before it was resumed. If no step has been taken since, that page's speed,
  /// timeline and stages are shown again.
  std::string earlier_page;
};

/// One page that needs no other file and runs no script.
std::string report_page(const ReportText& text, const History& history, const Usage& usage);

}  // namespace troupe::cli
