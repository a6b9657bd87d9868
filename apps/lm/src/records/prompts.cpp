#include "troupe/lm/prompts.hpp"

#include <ranges>

#include "chat/renderer.hpp"
#include "records/record.hpp"
#include "text/json.hpp"
#include "text/unicode.hpp"

namespace troupe::lm {

void read_prompts(const std::filesystem::path& path, const TextFormat& format,
                  const PromptOptions& options, const std::function<void(Prompt)>& take) {
  constexpr int64_t most_text_bytes = 256 << 20;
  std::optional<ChatRenderer> renderer;
  const auto take_row = [&](const Row& row, const Columns& columns, const Row& shown) {
    Record record = parse_prompt(row, columns, options.as_chat || options.system);
    if (record.form != RecordForm::conversation) {
      take({format.tokenizer.encode_start(record.text), false, shown.dump()});
      return;
    }
    OrderedJson& messages = record.conversation.messages;
    if (options.system && messages.front().at("role") != "system") {
      messages.insert(messages.begin(),
                      OrderedJson{{"role", "system"}, {"content", *options.system}});
    }
    if (!renderer) renderer.emplace(format);
    const auto rendered = renderer->render(messages, record.conversation.variables, Ending::open);
    take({format.tokenizer.encode(rendered.text), true, shown.dump()});
  };

  const auto is_known = [&](std::string_view column) {
    return options.columns.field_of(column).value_or(Field::ignored) != Field::ignored;
  };
  const FileFormat kind = format_of(path, is_known);
  if (kind == FileFormat::ids) throw InputError("{} has token ids, and not prompts", path.string());
  if (kind != FileFormat::text) {
    read_rows(path, kind, is_known,
              [&](const Row& row, const std::string&) { take_row(row, options.columns, row); });
    return;
  }
  const std::string text = read_text(path, most_text_bytes);
  for (int64_t number = 0; const auto part : std::views::split(text, '\n')) {
    const std::string line(part.begin(), part.end());
    within(fmt::format("{}, line {}", path.string(), ++number), [&] {
      if (!trim(line).empty()) take_row({{"prompt", line}}, {}, line);
    });
  }
}

}  // namespace troupe::lm
