#include "text/json.hpp"

#include <set>

namespace troupe::lm {
namespace {

/// Reads JSON without building it, since deep nesting would cost far more memory than its text.
class Inspector : public Json::json_sax_t {
 public:
  explicit Inspector(RepeatedKeys repeats) : repeats_(repeats) {}

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(int64_t) override { return true; }
  bool number_unsigned(uint64_t) override { return true; }
  bool number_float(double, const std::string&) override { return true; }
  bool string(std::string&) override { return true; }
  bool binary(Json::binary_t&) override { return true; }
  bool start_object(size_t) override { return enter(); }
  bool start_array(size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(std::string& name) override {
    if (repeats_ == RepeatedKeys::refused && !keys_.back().insert(name).second) {
      throw InputError("it has the key {} twice", excerpt(name));
    }
    return true;
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    const std::string_view message = error.what();  // "[json.exception.kind] the cause"
    throw InputError("it is not valid JSON: {}", message.substr(message.find(' ') + 1, 200));
  }

 protected:
  size_t depth() const { return keys_.size(); }

 private:
  bool enter() {
    if (keys_.size() == max_json_depth) {
      throw InputError("it nests more than {} deep", max_json_depth);
    }
    keys_.emplace_back();
    return true;
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  RepeatedKeys repeats_;
  std::vector<std::set<std::string>> keys_;  // Of each object or list that is open.
};

/// Notes the keys of one member of the outermost object.
class KeyLister final : public Inspector {
 public:
  explicit KeyLister(std::string_view member)
      : Inspector(RepeatedKeys::last_wins), member_(member) {}

  bool key(std::string& name) override {
    if (depth() == 1) is_inside_ = name == member_;
    if (depth() == 2 && is_inside_) keys.push_back(name);
    return true;
  }

  std::vector<std::string> keys;

 private:
  std::string_view member_;
  bool is_inside_ = false;
};

}  // namespace

Json parse_object(std::string_view text, RepeatedKeys repeats) {
  Inspector inspector(repeats);
  Json::sax_parse(text, &inspector);
  Json json = Json::parse(text);
  if (!json.is_object()) throw InputError("it is not a JSON object");
  return json;
}

std::vector<std::string> keys_in_order(std::string_view text, std::string_view member) {
  KeyLister lister(member);
  Json::sax_parse(text, &lister);
  return std::move(lister.keys);
}

Json read_object(const std::filesystem::path& path, int64_t max_bytes) {
  const std::string text = read_text(path, max_bytes);
  return within(path.native(), [&] { return parse_object(text); });
}

std::string excerpt(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace).substr(0, 60);
}

const Json& member(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

const Json::array_t& list_member(const Json& object, std::string_view key) {
  static const Json::array_t none;
  const Json& value = member(object, key);
  if (value.is_null()) return none;
  if (!value.is_array()) throw InputError("{} is {}, but must be a list", key, excerpt(value));
  return value.get_ref<const Json::array_t&>();
}

template <class T>
T checked(std::string_view name, const Json& value, Limits limits) {
  std::string wanted;
  if constexpr (std::is_same_v<T, bool>) {
    if (!value.is_boolean()) wanted = "true or false";
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (!value.is_string()) wanted = "a string";
  } else {
    constexpr bool whole = std::is_integral_v<T>;
    if (!(whole ? value.is_number_integer() : value.is_number()) ||
        value.get<double>() < limits.low || value.get<double>() > limits.high) {
      wanted =
          fmt::format("a {}number from {} to {}", whole ? "whole " : "", limits.low, limits.high);
    }
  }
  if (!wanted.empty()) throw InputError("{} is {}, but must be {}", name, excerpt(value), wanted);
  return value.get<T>();
}

template bool checked(std::string_view, const Json&, Limits);
template int64_t checked(std::string_view, const Json&, Limits);
template double checked(std::string_view, const Json&, Limits);
template std::string checked(std::string_view, const Json&, Limits);

void refuse_unless(const Json& object, std::string_view key, const Json& supported) {
  if (const Json& value = member(object, key); !value.is_null() && value != supported) {
    throw InputError("{} is {}, but only {} is supported", key, excerpt(value), supported.dump());
  }
}

}  // namespace troupe::lm
