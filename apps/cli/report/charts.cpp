#include "report/charts.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace troupe::cli {
namespace {

constexpr double chart_width = 900;
constexpr double chart_left = 64;
constexpr double chart_right = chart_width - 28;
constexpr double chart_top = 10;
constexpr double room_for_labels = 42;

/// Maps values to positions.
struct Axis {
  double from = 0, to = 0;
  double low = std::numeric_limits<double>::infinity(), high = -low;

  void include(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  double span() const { return high > low ? high - low : 1; }
  double operator()(double value) const { return from + (to - from) * (value - low) / span(); }

  /// From three to eight round values, at least `finest` apart.
  std::vector<double> ticks(double finest = 0) const {
    constexpr size_t most = 12;
    double gap = std::pow(10, std::floor(std::log10(span() / 3)));
    gap *= span() / gap > 16 ? 5 : 2 - static_cast<int>(span() / gap <= 8);
    gap = std::max(gap, finest);
    std::vector<double> values;
    for (double n = std::ceil(low / gap); n * gap <= high && values.size() < most; ++n) {
      values.push_back(n * gap);
    }
    return values;
  }
};

std::string svg_of(double height, const std::string& contents) {
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img">{}</svg>)", chart_width, height,
                     contents);
}

std::string lower_labels(const Axis& x, double finest, double bottom, const char* unit) {
  std::string svg = fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)",
                                std::midpoint(chart_left, chart_right), bottom + 36, unit);
  for (const double tick : x.ticks(finest)) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.9g}</text>)", x(tick),
                       bottom + 18, tick);
  }
  return svg;
}

std::string row_label(double y, const std::string& text) {
  return fmt::format(R"(<text x="{}" y="{:.1f}" text-anchor="end">{}</text>)", chart_left - 8,
                     y + 4, text);
}

double middle_step(const Curve::Point& point) {
  return std::midpoint(static_cast<double>(point.first), static_cast<double>(point.last));
}

}  // namespace

std::string line_chart(const std::vector<Series>& series, const std::vector<int64_t>& marks,
                       bool from_zero) {
  constexpr double bottom = 230;
  constexpr size_t most_dots = 40;
  Axis x{chart_left, chart_right};
  Axis y{bottom, chart_top};
  for (const Series& each : series) {
    for (const Curve::Point& point : each.curve->points()) {
      x.include(middle_step(point));
      y.include(point.mean());
    }
  }
  if (x.low > x.high) return "<p>No step has been taken.</p>";
  if (from_zero) y.include(0);

  std::string svg = lower_labels(x, 1, bottom, "step");
  for (const double tick : y.ticks()) {
    svg +=
        fmt::format(R"(<path class="grid" d="M{} {:.1f}H{}"/>)", chart_left, y(tick), chart_right) +
        row_label(y(tick), fmt::format("{:.6g}", tick));
  }
  for (const int64_t step : marks) {
    svg += fmt::format(R"(<path class="mark" d="M{:.1f} {}V{}"/>)",
                       x(std::clamp(static_cast<double>(step), x.low, x.high)), chart_top, bottom);
  }
  for (const auto& [curve, style] : series) {
    std::string corners;
    for (const Curve::Point& point : curve->points()) {
      const auto [across, up] = std::pair(x(middle_step(point)), y(point.mean()));
      corners += fmt::format("{:.1f},{:.1f} ", across, up);
      if (curve->points().size() > most_dots) continue;
      svg +=
          fmt::format(R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="3"/>)", style, across, up);
    }
    svg += fmt::format(R"(<polyline class="{}" points="{}"/>)", style, corners);
  }
  return svg_of(bottom + room_for_labels, svg);
}

std::string timeline_chart(const std::vector<StageProfile>& stages) {
  constexpr double row = 34;
  constexpr double bar = 26;
  if (stages.empty()) return "<p>No step has been taken since the run was resumed.</p>";
  const double origin = std::ranges::min(stages, {}, &StageProfile::begin).begin;
  const auto milliseconds = [origin](double time) { return 1000 * (time - origin); };
  const Axis x{chart_left, chart_right, 0,
               milliseconds(std::ranges::max(stages, {}, &StageProfile::end).end)};

  std::string svg;
  double top = chart_top;
  for (size_t index = 0; index < stages.size(); ++index, top += row) {
    svg += row_label(top + bar / 2, fmt::format("stage {}", index));
    for (const Activity& activity : stages[index].activities) {
      if (activity.is_transfer()) continue;
      const double left = x(milliseconds(activity.begin));
      const std::string subject = activity.kind == Activity::Kind::optimizer
                                      ? ""
                                      : fmt::format(" of microbatch {} on partition {}",
                                                    activity.microbatch, activity.partition);
      svg += fmt::format(
          R"(<rect class="k{}" x="{:.2f}" y="{}" width="{:.2f}" height="{}"><title>{}{}: {:.3g} ms</title></rect>)",
          static_cast<int>(activity.kind), left, top, x(milliseconds(activity.end)) - left, bar,
          to_string(activity.kind), subject, 1000 * (activity.end - activity.begin));
    }
  }
  return svg_of(top + room_for_labels, svg + lower_labels(x, 0, top - 6, "milliseconds"));
}

}  // namespace troupe::cli
