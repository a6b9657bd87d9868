// The built-in templates differ only in the text around a turn. They are saved with the model, so
// each is a complete Jinja program that any tool can run.

#include "chat/builtin_templates.hpp"

#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

/// Defines `turns`, with tools, calls and results written into the contents.
constexpr std::string_view turns_with_tools = R"({% set ns = namespace(turns=[]) %}
{% if tools %}
  {% set listing = 'You can call these tools:\n' ~ tools | map('tojson') | join('\n') %}
  {% set ns.turns = [('system', listing)] %}
{% endif %}
{% if documents %}
  {% set listing = 'Use these documents:\n' ~ documents | map('tojson') | join('\n') %}
  {% set ns.turns = ns.turns + [('system', listing)] %}
{% endif %}
{% for message in messages %}
  {% set ns.parts = [message.content] if message.content else [] %}
  {% if message.reasoning_content %}
    {% set ns.parts = ['<think>' ~ message.reasoning_content ~ '</think>'] + ns.parts %}
  {% endif %}
  {% for tool_call in message.tool_calls or [] %}
    {% set wanted = tool_call.function or tool_call %}
    {% set request = {'name': wanted.name, 'arguments': wanted.arguments or {}} | tojson %}
    {% set ns.parts = ns.parts + ['<tool_call>' ~ request ~ '</tool_call>'] %}
  {% endfor %}
  {% set ns.turns = ns.turns + [(message.role, ns.parts | join('\n'))] %}
{% endfor %}
)";

constexpr std::string_view chatml_turns = R"({% for role, content in ns.turns %}
  {{- '<|im_start|>' ~ role ~ '\n' ~ content ~ '<|im_end|>\n' -}}
{% endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt -}}
)";

constexpr std::string_view llama3_turns = R"({{- bos_token -}}
{% for role, content in ns.turns %}
  {{- '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' ~ content | trim ~ '<|eot_id|>' -}}
{% endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt -}}
)";

// The prompt ends before the space, which belongs to the answer's first token.
constexpr std::string_view plain_turns = R"({{- bos_token -}}
{% for role, content in ns.turns %}
  {{- role | capitalize ~ ': ' ~ content ~ (eos_token if role == 'assistant') ~ '\n' -}}
{% endfor %}
{{- 'Assistant:' if add_generation_prompt -}}
)";

ChatTemplate with_turns(std::string name, std::string_view turns) {
  return {std::move(name), fmt::format("{}{}", turns_with_tools, turns)};
}

}  // namespace

ChatTemplate ChatTemplate::plain() { return with_turns("plain", plain_turns); }

ChatTemplate builtin_template(const std::string& name) {
  if (name == "chatml") return with_turns(name, chatml_turns);
  if (name == "llama3") return with_turns(name, llama3_turns);
  if (name == "plain") return ChatTemplate::plain();
  throw InputError("the chat template {} is neither a file, nor one of chatml, llama3 and plain",
                   name);
}

ChatTemplate default_template(const Tokenizer& tokenizer) {
  const auto has = [&](const char* token) { return tokenizer.id_of(token).has_value(); };
  if (has("<|im_start|>") && has("<|im_end|>")) return builtin_template("chatml");
  if (has("<|start_header_id|>") && has("<|eot_id|>")) return builtin_template("llama3");
  return ChatTemplate::plain();
}

}  // namespace troupe::lm
