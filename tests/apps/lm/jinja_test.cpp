// Each text that these tests expect is the one that Jinja2 3.1 gives, as `transformers` sets it up.

#include <thread>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "jinja/limits.hpp"
#include "jinja/template.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::test {
namespace {

namespace jinja = lm::jinja;

struct JinjaCase {
  std::string source;
  std::string_view expected;
};

const nlohmann::ordered_json& jinja_variables() {
  static const auto variables = nlohmann::ordered_json::parse(R"({
    "messages": [{"role": "user", "content": " Hé "}, {"role": "assistant", "content": "Yes"}],
    "tool": {"name": "<é>", "items": [1, 2.0, null, true], "empty": {}},
    "numbers": [3, 1, 2]})");
  return variables;
}

jinja::Rendering render_jinja(std::string_view source,
                              const nlohmann::ordered_json& variables = jinja_variables()) {
  constexpr std::tm now{.tm_min = 6, .tm_hour = 5, .tm_mday = 4, .tm_mon = 2, .tm_year = 125};
  return jinja::Template(source).render(variables, now);
}

/// The message of the error, or "" if there is none.
std::string jinja_error(std::string_view source,
                        const nlohmann::ordered_json& variables = jinja_variables()) {
  try {
    render_jinja(source, variables);
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

void expect_texts(std::initializer_list<JinjaCase> cases) {
  for (const auto& [source, text] : cases) {
    SCOPED_TRACE(source);
    EXPECT_NO_THROW(EXPECT_EQ(render_jinja(source).text, text)) << jinja_error(source);
  }
}

void expect_refusals(std::initializer_list<JinjaCase> cases) {
  for (const auto& [source, words] : cases) {
    SCOPED_TRACE(source.substr(0, 200));
    const std::string error = jinja_error(source);
    EXPECT_THAT(error, testing::StartsWith("line "));
    EXPECT_THAT(error, testing::HasSubstr(std::string(words)));
  }
}

std::string copies_of(std::string_view text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

/// A template that starts `ns.v` as `first`, and sets it to `next` some number of times.
std::string jinja_iteration(std::string_view first, std::string_view next, int count) {
  return fmt::format(
      "{{% set ns = namespace(v={}) %}}"
      "{{% for i in range({}) %}}{{% set ns.v = {} %}}{{% endfor %}}",
      first, count, next);
}

TEST(Jinja, BlockTagsTakeTheirIndentAndLineBreakWithThem) {
  expect_texts({
      {"a\n  {% if true %}\n  b\n  {% endif %}\nc\n", "a\n  b\nc"},
      {"a {% if true %} b {% endif %} c", "a  b  c"},
      {"  {{ 1 }}\n  {# note #}\n2\r\n3\n\n", "  1\n2\n3\n"},
      {"a \n {{- 1 -}} \n b {%- if true -%} \n c {%- endif %}", "a1bc"},
      {"  {%+ if true +%}\na{% endif %}", "  \na"},
      {"{% raw %}{{ a }}{% if %}{% endraw %}", "{{ a }}{% if %}"},
  });
}

TEST(Jinja, ValuesPrintAsInPython) {
  expect_texts({
      {"{{ tool }}", "{'name': '<é>', 'items': [1, 2.0, None, True], 'empty': {}}"},
      {"{{ (1,), (), 0x1F, 1_000, 1e16, 1e-5, 0.1 + 0.2 }}",
       "((1,), (), 31, 1000, 1e+16, 1e-05, 0.30000000000000004)"},
      {R"({{ ["it's", 'a' "b", '\n\x01\u00a0'] }})", R"(["it's", 'ab', '\n\x01\xa0'])"},
      {"{{ {1: {2: 3}} }} {{ {'a': 1}.items() }}", "{1: {2: 3}} dict_items([('a', 1)])"},
      {"<{{ missing }}{{ tool.missing }}{{ numbers[9] }}{{ 1 if false }}>", "<>"},
  });
}

TEST(Jinja, OperatorsKeepJinjasPrecedenceAndPythonsResults) {
  expect_texts({
      {"{{ 1 + 2 * 3, 7 / 2, -7 // 2, -7 % 3, 2 ** 3 ** 2, -3 | abs }}", "(7, 3.5, -4, 2, 64, 3)"},
      {"{{ 1 < 2 < 2, 1 == 1.0, [1, 2] < [1, 3], not 1 == 2 }}", "(False, True, True, True)"},
      {"{{ '' or 'a', 0 and missing.x, 'y' if numbers else 'n' }}", "('a', 0, 'y')"},
      {"{{ 'a' ~ 1 ~ none, 'ab' * 2, [1] + [2] }}", "('a1None', 'abab', [1, 2])"},
      {"{{ 'é' in 'Hé', 4 not in numbers, 'name' in tool }}", "(True, True, True)"},
      {"{{ 'añb'[1], 'añb'[::-1], numbers[1:], numbers[-1], numbers.0 }}",
       "('ñ', 'bña', [1, 2], 2, 3)"},
      {"{{ tool.items is callable, tool['items'][0] }}", "(True, 1)"},
      {"{{ '%s=%05.1f' % ('x', 2), '{}|{k:>3}|{!r}'.format(1, 'a', k=2) }}",
       R"(('x=002.0', "1|  2|'a'"))"},
      {"{{ '<' | safe + '<' }}", "<&lt;"},
  });
}

TEST(Jinja, LoopsKnowTheirPlaceAndCanBeLeft) {
  expect_texts({
      {"{% for n in numbers %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.cycle('a', 'b') }}"
       "{{ '.' if loop.last else ',' }}{% endfor %}",
       "12a,21b,30a."},
      {"{% for n in numbers if n > 1 %}{{ loop.previtem }}<{{ n }}>{{ loop.nextitem }}"
       "/{{ loop.length }} {% endfor %}",
       "<3>2/2 3<2>/2 "},
      {"{% for c in 'aab' %}{{ c if loop.changed(c) }}{% endfor %}", "ab"},
      {"{% for k, v in {'b': 1, 'a': 2}.items() %}{{ k }}{{ v }}{% endfor %}", "b1a2"},
      {"{% for n in missing %}a{% else %}b{% endfor %}", "b"},
      {"{% for n in range(9) %}{% if n == 1 %}{% continue %}{% elif n == 3 %}{% break %}"
       "{% else %}{{ n }}{% endif %}{% endfor %}",
       "02"},
  });
}

TEST(Jinja, OnlyANamespaceCarriesAValueOutOfAScope) {
  expect_texts({
      {"{% set n = 0 %}{% for c in 'ab' %}{% set n = n + 1 %}{{ n }}{% endfor %}{{ n }}", "110"},
      {jinja_iteration("0", "ns.v + i", 4) + "{{ ns.v }}", "6"},
      {"{% if true %}{% set a, b = 1, 2 %}{% endif %}{% with a = 3 %}{{ a }}{% endwith %}{{ a }}",
       "31"},
      {"{% set s | upper %}a{% set t = 1 %}{% endset %}{{ s }}{{ t }}", "A"},
      {"{% set a = 'b' %}{% set s | replace('a', a) %}a{% endset %}{{ s }}", "b"},
      {"{% filter replace('a', 'b') %}a{{ 'a' }}{% endfilter %}", "bb"},
  });
}

TEST(Jinja, MacrosTakeArgumentsAndMayRecurse) {
  expect_texts({
      {"{% macro m(a, b=a + 1) %}{{ a }}{{ b }}{% endmacro %}{{ m(1) }} {{ m(b=5, a=4) }}",
       "12 45"},
      {"{% macro m() %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(*[1], **{'k': 2}) }}",
       "(1,){'k': 2}"},
      {"{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(3) }}", "3210"},
      {"{% macro m() %}<{{ caller(1) }}>{% endmacro %}{% call(n) m() %}{{ n }}{% endcall %}",
       "<1>"},
      {"{% macro m() %}{{ a }}{% endmacro %}{% set a = 1 %}{% with a = 2 %}{{ m() }}{% endwith %}",
       "1"},
  });
}

TEST(Jinja, FiltersAndTestsGiveWhatJinjasDo) {
  expect_texts({
      {"{{ messages | map(attribute='content') | map('trim') | join('+') }}", "Hé+Yes"},
      {"{{ (messages | selectattr('role', 'eq', 'user') | first).content | length }}", "4"},
      {"{{ numbers | reject('odd') | list, numbers | sort, numbers | reverse | list }}",
       "([2], [1, 2, 3], [2, 1, 3])"},
      {"{{ numbers | min, numbers | max, numbers | sum, numbers | last }}", "(1, 3, 6, 2)"},
      {"{{ {'B': 1, 'a': 2} | dictsort, 'aAb' | unique | list }}",
       "([('a', 2), ('B', 1)], ['a', 'b'])"},
      {"{{ missing | default(1), none | default(1), '' | default(1, true) }}", "(1, None, 1)"},
      {"{{ '4.7' | int, 'x' | int(9), '2' | float, 2.5 | round }}", "(4, 9, 2.0, 2.0)"},
      {R"({{ 'a\n\nb' | indent(2) }})", "a\n\n  b"},
      {"{{ 'it\\'s a-b' | title }} {{ '<&>' | e }} {{ '%d%%' | format(5) }}",
       "It's A-B &lt;&amp;&gt; 5%"},
      {"{{ 'a' is iterable, tool is sequence, true is number, 6 is divisibleby 3 }}",
       "(True, True, True, True)"},
      {"{{ missing is defined, missing is none, numbers is mapping, 0 is false }}",
       "(False, False, False, False)"},
      {"{% if false %}{{ 1 | unknown }}{% endif %}a", "a"},
  });
}

TEST(Jinja, MethodsWorkOnCharactersAsPythonsDo) {
  expect_texts({
      {"{{ ' a  b '.split(), 'a,b,c'.rsplit(',', 1), 'a=b'.partition('=') }}",
       "(['a', 'b'], ['a,b', 'c'], ('a', '=', 'b'))"},
      {R"({{ '\u3000a\n'.strip(), 'éaé'.lstrip('é'), 'a\r\nb'.splitlines() }})",
       "('a', 'aé', ['a', 'b'])"},
      {"{{ 'éab'.find('b'), 'aaa'.count('aa'), 'ab'.startswith(('x', 'a')) }}", "(2, 1, True)"},
      {"{{ 'aaa'.replace('a', 'b', 2), '-'.join('ab') }}", "('bba', 'a-b')"},
      {"{{ 'ß'.upper(), 'ΟΣ Σ'.lower(), 'ʰ'.islower(), '🄰'.isupper() }}",
       "('SS', 'ος σ', True, True)"},
      {"{{ tool.get('x'), tool.get('x', 1), tool.keys() | first, numbers.index(2) }}",
       "(None, 1, 'name', 2)"},
  });
}

TEST(Jinja, TojsonKeepsOrderAndEscapesNoHtml) {
  expect_texts({
      {"{{ tool | tojson }}", R"({"name": "<é>", "items": [1, 2.0, null, true], "empty": {}})"},
      {"{{ {'a': [1], 'b': []} | tojson(indent=1) }}", "{\n \"a\": [\n  1\n ],\n \"b\": []\n}"},
      {"{{ {'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':')) }}",
       R"({"a":2,"b":1})"},
      {R"({{ 'é🌊"\n' | tojson(ensure_ascii=true) }})", R"("\u00e9\ud83c\udf0a\"\n")"},
  });
}

TEST(Jinja, KnowsOnlyTheTimeThatItIsGiven) {
  expect_texts({{"{{ strftime_now('%d %b %Y, %-H:%M') }}", "04 Mar 2025, 5:06"}});
  const jinja::Template asks("{{ strftime_now is defined }}");
  EXPECT_EQ(asks.render(jinja_variables(), std::nullopt).text, "False");
}

TEST(Jinja, GenerationBlocksAreReportedInBytes) {
  const jinja::Rendering rendering = render_jinja(
      "{% for m in messages %}é{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}");
  EXPECT_EQ(rendering.text, "é Hé éYes");
  EXPECT_THAT(rendering.generations,
              testing::ElementsAre(testing::FieldsAre(2, 7), testing::FieldsAre(9, 12)));
  expect_refusals({{"{% set s %}a{% generation %}b{% endgeneration %}{% endset %}{{ s }}",
                    "'generation' is not supported after other text"}});
}

TEST(Jinja, AnErrorNamesItsLine) {
  expect_refusals({
      {"a\n{{ raise_exception('No ' ~ 1) }}", "line 2: No 1"},
      {"\r\n\r\n{{ missing.x }}", "line 3: 'missing' is undefined"},
      {"{% macro m() %}\n{{ 1 / 0 }}\n{% endmacro %}\n{{ m() }}", "line 2: division by zero"},
      {"{# a\nb #}{{ 'a\nb' +\n}}", "line 4: expected an expression"},
      {"\n{{ 'a' + 1 }}", "line 2: a value of type str cannot be combined with int"},
      {"\n{{ 1 | unknown }}", "line 2: there is no filter or test 'unknown'"},
      {"{% if true %}\na", "line 2: expected 'endif'"},
      {"\n{{ 'a }}\n\n", "line 2: the string is never closed"},
      {"\n{% break %}", "line 2: 'break' or 'continue' is outside a loop"},
      {"\n\xFF", "line 2: the template is not valid UTF-8"},
  });
}

TEST(Jinja, WhatMightDifferFromJinjaIsRefused) {
  expect_refusals({
      {"{{ 'a' | center }}", "'center' is not supported"},
      {"{{ 'a'.zfill(2) }}", "'zfill' is not supported"},
      {"{{ cycler(1) }}", "'cycler' is not supported"},
      {"{% for n in numbers recursive %}{% endfor %}", "recursive loops are not supported"},
      {"{{ 2 ** 64 }}", "beyond 64 bits"},
      {R"({{ '\x1E1' | int }})", "as a number is not supported"},
      {"{% set s | indent(width) %}{% endset %}", "cannot be the first to use 'width'"},
      {"{{ 1e308 * 10 }}", "infinity"},
      {"{{ numbers | select }}", "generator cannot be printed"},
      {"{% set g = numbers | select %}{{ g | first }}{{ g | first }}", "a generator twice"},
      {"{% set ns = namespace(v=1) %}{% set g = [ns] | map(attribute='v') %}"
       "{% set ns.v = 2 %}{{ g | list }}",
       "Namespace cannot be read through"},
      {"{% set ns = namespace() %}{% for n in numbers if not ns.v or ns.v.length %}"
       "{% set ns.v = loop %}{{ loop.last }}{% endfor %}",
       "its own loop's condition"},
      {"{{ [1] | tojson(indent=1.5) }}", "cannot be used as an indent"},
      {"{{ [1] | tojson(separators=(1, 2)) }}", "cannot be used as a separator"},
      {"{{ numbers | sort(reverse=2 ** 40) }}", "too large for a flag"},
      {R"({{ strftime_now('a\0b') }})", "cannot hold NUL"},
      {"{{ strftime_now('%s') }}", "'%s' is not supported"},
  });
}

TEST(Jinja, CannotReachFilesOrPythonsInternals) {
  expect_refusals({
      {"{% include 'other' %}", "the tag 'include'"},
      {"{% import 'other' as o %}", "the tag 'import'"},
      {"{% from 'other' import m %}", "the tag 'from'"},
      {"{% extends 'other' %}", "the tag 'extends'"},
      {"{{ open('other') }}", "'open' is undefined"},
      {"{{ self }}", "'self' is not supported"},
      {"{{ ''.__class__ }}", "'__class__' of str is not supported"},
      {"{{ tool['__class__'] }}", "'__class__' of dict is not supported"},
      {"{{ range.__globals__ }}", "'__globals__' of function is not supported"},
      {"{{ [''] | map(attribute='__class__') | list }}", "'__class__' of str is not supported"},
      {"{{ '' | attr('__class__') }}", "'attr' is not supported"},
      {"{{ '{0.__class__}'.format('') }}", "is not supported"},
  });
}

TEST(Jinja, CannotChangeItsVariables) {
  expect_refusals({
      {"{{ numbers.append(1) }}", "'append' is undefined"},
      {"{{ tool.pop('name') }}", "'pop' is undefined"},
      {"{% set tool.name = 1 %}", "use a namespace"},
  });
}

TEST(Jinja, RefusesVariablesThatItCannotHold) {
  const auto error_for = [](const nlohmann::ordered_json& value) {
    return jinja_error("{{ v }}", {{"v", value}});
  };
  EXPECT_EQ(error_for("\xFF"), "line 1: a variable is not valid UTF-8");
  EXPECT_EQ(error_for(UINT64_MAX), "line 1: integers beyond 64 bits are not supported");
  EXPECT_EQ(error_for(nlohmann::ordered_json::parse(copies_of("[", 101) + copies_of("]", 101))),
            "line 1: values are nested more than 100 deep");
}

TEST(Jinja, RunawayWorkEndsAtTheLimitOnSteps) {
  expect_refusals({
      {"{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
       "steps"},
      {jinja_iteration("1", "[ns.v, ns.v]", 60) + "{{ ns.v == ns.v }}", "steps"},
      {"{% set row = [''] * 99999 %}" + jinja_iteration("0", "row | string", 40), "steps"},
      {"{{ [1] * 2 ** 60 }}", "steps"},
  });
}

TEST(Jinja, ALongerConversationIsAllowedMoreSteps) {
  constexpr std::string_view source = "{{ messages | length }}{{ (' ' * 3000000).strip() }}";
  EXPECT_THAT(jinja_error(source), testing::HasSubstr("steps"));
  EXPECT_EQ(jinja_error(source, {{"messages", std::vector<int>(100)}}), "");
}

TEST(Jinja, SizesAreLimited) {
  EXPECT_EQ(jinja_error(std::string(jinja::max_source_bytes, 'a')), "");
  expect_texts({{"{{ range(100000) | length }}", "100000"}});
  expect_refusals({
      {std::string(jinja::max_source_bytes + 1, 'a'), "longer than 1048576 bytes"},
      {"{{ range(100001) }}", "a range is longer than 100000"},
      {"{{ 'a' * 2 ** 60 }}", "longer than 64 MiB"},
      {"{% set s = 'a' * 2 ** 20 %}{% for i in range(65) %}{{ s }}{% endfor %}",
       "longer than 64 MiB"},
  });
}

TEST(Jinja, MemoryIsLimitedAndAllGivenBack) {
  // The input is long so that the steps do not run out first.
  const std::string source = "{{ v | length }}" + jinja_iteration("[]", "ns.v + ['a' * 2**24]", 33);
  EXPECT_EQ(jinja_error(source, {{"v", std::vector<int>(1000)}}),
            "line 1: the template needs more than 512 MiB of memory");
  EXPECT_EQ(jinja::budget.memory, 0);
}

TEST(Jinja, NestingIsRefusedBeforeAThreadsStackRunsOut) {
  std::thread([] {
    constexpr std::string_view too_deep = "the template is nested more than 100 deep";
    // At each level of this recursion, filters recurse through a value that is nearly too deep.
    const std::string deepest = jinja_iteration("1", "[ns.v]", 98) +
                                "{% macro m() %}{{ ns.v | map(" + copies_of("'map', ", 90) +
                                "'tojson') | list | length }}{{ m() }}{% endmacro %}{{ m() }}";
    expect_refusals({
        {"{{ " + copies_of("(", 9999) + " }}", too_deep},
        {"{{ " + copies_of("f(a=", 9999) + " }}", too_deep},
        {"{{ " + copies_of("not ", 9999) + " }}", too_deep},
        {"{{ " + copies_of("-", 9999) + " }}", too_deep},
        {"{{ 1" + copies_of(" + 1", 9999) + " }}", too_deep},
        {"{{ a" + copies_of(".a", 9999) + " }}", too_deep},
        {"{% set " + copies_of("(", 9999) + " %}", too_deep},
        {copies_of("{% for a in b %}", 9999), too_deep},
        {copies_of("{% call m() %}", 9999), too_deep},
        {jinja_iteration("1", "[ns.v]", 101), "values are nested more than 100 deep"},
        {"{{ 'a' | map(" + copies_of("'map', ", 9999) + ") }}", "more than 100 arguments"},
        {"{% macro m(a=m()) %}{% endmacro %}{{ m() }}", "nested more than 600 deep"},
        {"{% macro m() %}{% for a in 'a' if m() %}{% endfor %}{% endmacro %}{{ m() }}",
         "nested more than 600 deep"},
        {deepest, "nested more than 600 deep"},
    });
  }).join();
}

TEST(Jinja, ThreadsRenderOneTemplateAtOnce) {
  const jinja::Template shared(jinja_iteration("0", "ns.v + n", 1000) + "{{ ns.v }}");
  std::vector<std::jthread> threads;
  for (const int n : {1, 2, 3, 4}) {
    threads.emplace_back([&shared, n] {
      EXPECT_EQ(shared.render({{"n", n}}, std::nullopt).text, std::to_string(1000 * n));
    });
  }
}

}  // namespace
}  // namespace troupe::test
