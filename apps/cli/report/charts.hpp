#pragma once

// The report's pictures, as SVG. They hold numbers and fixed words, and never a user's text.

#include <string>
#include <vector>

#include "report/history.hpp"

namespace troupe::cli {

struct Series {
  const Curve* curve = nullptr;
  const char* style = "";  ///< A class of the report's style sheet.
};

/// The series over the steps, with a dashed line at each of `marks`.
std::string line_chart(const std::vector<Series>& series, const std::vector<int64_t>& marks,
                       bool from_zero);

/// A row of bars for each stage. A bar's CSS class is "k" and the number of its `Activity::Kind`.
std::string timeline_chart(const std::vector<StageProfile>& stages);

}  // namespace troupe::cli
