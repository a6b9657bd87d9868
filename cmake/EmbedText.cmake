# Run as a script: writes to OUTPUT a source file whose embedded_text() is the FILES, joined.

set(bytes "")
foreach(path IN LISTS FILES)
  file(READ "${path}" hex HEX)
  string(APPEND bytes "${hex}")
endforeach()
string(REGEX REPLACE "(..)" "'\\\\x\\1'," characters "${bytes}")

file(WRITE "${OUTPUT}" "#include \"inputs/embedded_text.hpp\"

std::string_view troupe::cli::embedded_text() {
  static constexpr char text[] = {${characters}};
  return {text, sizeof text};
}
")
