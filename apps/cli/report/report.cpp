#include "report/report.hpp"

#include <set>

#include "report/charts.hpp"

namespace troupe::cli {
namespace {

constexpr auto page_head = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --page: #fff; --ink: #1c1e21; --soft: #5f6670; --rule: #dfe2e6 }
@media (prefers-color-scheme: dark) {
  :root { --page: #16181b; --ink: #e8eaed; --soft: #a3a9b2; --rule: #363a40 }
}
body { font: 15px/1.5 system-ui, sans-serif; background: var(--page); color: var(--ink);
  max-width: 900px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { margin: 2rem 0 .3rem; font-size: 1.15rem } p { color: var(--soft); margin: .3rem 0 }
dl { display: flex; flex-wrap: wrap; gap: .5rem 3rem; margin: 1.5rem 0 }
dt { color: var(--soft) } dd { margin: 0; font-size: 1.6rem; font-weight: 600 }
table { border-collapse: collapse; width: 100% } pre { white-space: pre-wrap }
th, td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid var(--rule) }
th, .short { white-space: nowrap }
svg text { fill: var(--soft); font-size: 12px } .grid { stroke: var(--rule) }
.mark { stroke: var(--soft); stroke-dasharray: 4 4 }
polyline { fill: none; stroke: currentColor; stroke-width: 1.5 } circle, rect { fill: currentColor }
rect { stroke: var(--page); stroke-width: .5 } i { font-style: normal; margin-right: .3em } span { margin-right: 1.2em }
.k0 { color: #2f7fd1 } .k1 { color: #d55e00 } .k2 { color: #e69f00 } .k3 { color: #009e73 } .k4 { color: #b26aa0 }
</style>
)";

std::string as_html(const std::string& text) {
  std::string html;
  for (const char c : without_controls(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    html += is_markup ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return html;
}

std::string legend_entry(int style, std::string_view name) {
  return fmt::format(R"(<span><i class="k{}">&#9632;</i>{}</span>)", style, name);
}

/// A part of the page that needs a step's measurements. HTML comments mark its ends, so that a
/// resumed run which takes no step can copy the part from the earlier page.
std::string measured(std::string_view name, const std::string& html, const ReportText& text,
                     const Usage& usage) {
  const std::string opening = fmt::format("<!--{}-->", name);
  const std::string closing = fmt::format("<!--/{}-->", name);
  const size_t begin = text.earlier_page.find(opening);
  const size_t end = text.earlier_page.find(closing, begin);
  if (!usage.stages().empty() || end == std::string::npos) return opening + html + closing;
  return text.earlier_page.substr(begin, end - begin) + closing;
}

std::string headline_figure(const char* name, const std::string& value) {
  return fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", name, value);
}

std::string speed_figure(const Usage& usage) {
  if (usage.stages().empty()) return "";
  return headline_figure("Tokens/s", fmt::format("{:.0f}", usage.tokens_per_second()));
}

std::string loss_figures(const History& history) {
  std::string html;
  if (const auto& points = history.loss().points(); !points.empty()) {
    html += headline_figure("Steps", fmt::to_string(points.back().last));
    html += headline_figure("Loss", fmt::format("{:.4f}", points.back().mean()));
  }
  if (const auto& points = history.validation().points(); !points.empty()) {
    html += headline_figure("Validation loss", fmt::format("{:.4f}", points.back().mean()));
  }
  return html;
}

std::string curves_section(const History& history) {
  std::vector<int64_t> marks;
  marks.reserve(history.incidents().size());
  for (const History::Incident& incident : history.incidents()) marks.push_back(incident.step);
  const bool validates = !history.validation().points().empty();
  return fmt::format(
      "<h2>Loss</h2><p>{}{}{}</p>{}\n<h2>Tokens per second</h2>{}\n", legend_entry(0, "training"),
      validates ? legend_entry(1, "validation") : "",
      marks.empty() ? "" : "Dashed lines mark the recoveries, joins and moves.",
      line_chart({{&history.loss(), "k0"}, {&history.validation(), "k1"}}, marks, false),
      line_chart({{&history.throughput(), "k3"}}, marks, true));
}

std::string timeline_section(const StepResult& step) {
  std::set<Activity::Kind> kinds;
  for (const StageProfile& stage : step.stages) {
    for (const Activity& activity : stage.activities) {
      if (!activity.is_transfer()) kinds.insert(activity.kind);
    }
  }
  std::string legend;
  for (const Activity::Kind kind : kinds)
    legend += legend_entry(static_cast<int>(kind), to_string(kind));
  return fmt::format("<h2>Timeline of the last step</h2><p>{}</p>{}\n",
                     legend.empty() ? "" : legend + "Gaps are idle time.",
                     timeline_chart(step.stages));
}

std::string stages_section(const Usage& usage) {
  std::string rows;
  for (int index = 0; const Usage::Stage& stage : usage.stages()) {
    rows +=
        fmt::format("<tr><td>{}<td>{}<td class=short>{:.1f}%<td class=short>{} MiB", index++,
                    as_html(stage.node), 100 * stage.idle_share(), (stage.peak_bytes >> 20) + 1);
  }
  if (rows.empty()) return "";
  return "<h2>Stages</h2><table><tr><th>Stage<th>Where<th>Idle<th>Peak memory of tensors" + rows +
         fmt::format("</table><p>The speed is limited by {}.</p>\n", as_html(usage.bottleneck()));
}

std::string links_section(const Usage& usage) {
  std::string rows;
  for (const auto& [ends, bytes] : usage.traffic()) {
    const double mebibytes = static_cast<double>(bytes) / (1 << 20);
    rows += fmt::format("<tr><td>{}<td>{}<td class=short>{:.1f} MiB<td class=short>{:.3f} MiB",
                        as_html(ends.first), as_html(ends.second), mebibytes,
                        mebibytes / static_cast<double>(usage.all_steps()));
  }
  if (rows.empty()) return "";
  return "<h2>Links</h2><table><tr><th>From<th>To<th>Traffic<th>Per step" + rows + "</table>\n";
}

std::string recoveries_section(const History& history) {
  std::string rows;
  for (const auto& [step, time, text] : history.incidents()) {
    rows += fmt::format("<tr><td class=short>{}<td class=short>{}<td>{}", as_html(time), step,
                        as_html(text));
  }
  return "<h2>Recoveries, joins and moves</h2>" +
         (rows.empty() ? "<p>There were none.</p>\n"
                       : "<table><tr><th>Time<th>Step<th>Event" + rows + "</table>\n");
}

}  // namespace

std::string report_page(const ReportText& text, const History& history, const Usage& usage) {
  const std::string speed = measured("speed", speed_figure(usage), text, usage);
  const std::string stages = measured(
      "stages", timeline_section(usage.last_step()) + stages_section(usage) + links_section(usage),
      text, usage);
  return page_head +
         fmt::format("<title>{0}</title>\n<h1>{0}</h1><p>{1}</p><p>{2}</p>\n", as_html(text.title),
                     as_html(text.subject), as_html(text.outcome)) +
         fmt::format("<dl>{}{}</dl>\n", loss_figures(history), speed) + curves_section(history) +
         stages + recoveries_section(history) +
         fmt::format("<h2>Settings</h2><pre>{}</pre>\n</html>\n", as_html(text.settings));
}

}  // namespace troupe::cli
