// Plain files, and the safetensors format on top of them.

#include "support/files.hpp"

#include <array>
#include <bit>
#include <ctime>
#include <filesystem>
#include <iterator>
#include <string>

#include <gtest/gtest.h>
#include <sys/stat.h>

#include "reference.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/file.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;

using enum DType;
constexpr std::array all_types{boolean, u8, i32, i64, f16, bf16, f32, f64};

class Files : public testing::Test {
 protected:
  int64_t files_in_folder() const { return std::distance(fs::directory_iterator(dir.path()), {}); }

  TempDir dir;
  fs::path path = dir / "data";
};

TEST_F(Files, AreReadAtAnyPosition) {
  write_file(path, "0123456789");
  const InputFile file(path);
  EXPECT_EQ(file.size(), 10);
  EXPECT_EQ(file.read(7, 3), "789");
  EXPECT_EQ(file.read(2, 2), "23");
  EXPECT_EQ(file.read(10, 0), "");
}

TEST_F(Files, ReadOutsideTheFileIsRefusedBeforeMemoryIsTaken) {
  write_file(path, "0123456789");
  const InputFile file(path);
  EXPECT_ERROR(file.read(8, 3), InputError, "data is truncated: it has no byte 10");
  EXPECT_ERROR(file.read(0, int64_t{1} << 60), InputError, "it has no byte 10");
  EXPECT_ERROR(file.read(0, -1), InputError, "cannot read");
  EXPECT_ERROR(file.read(-1, 1), InputError, "cannot read");
}

TEST_F(Files, WhatIsNotAFileIsNamedWithoutHanging) {
  EXPECT_ERROR(InputFile{path}, InputError, path.string() + ": No such file or directory");
  EXPECT_ERROR(InputFile{dir.path()}, InputError, "it is a folder");
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  EXPECT_ERROR(InputFile{path}, InputError, "it is a pipe or a device");
}

TEST_F(Files, AtomicFileReplacesItsTargetOnlyOnCommit) {
  write_file(path, "old");
  AtomicFile file(path, 0600);
  file.write("new ");
  file.write("text");
  EXPECT_EQ(read_file(path), "old");
  file.commit();
  EXPECT_EQ(read_file(path), "new text");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(files_in_folder(), 1);
}

TEST_F(Files, AtomicFileThatIsAbandonedOrFailsLeavesNoTrace) {
  AtomicFile(path).write("never committed");
  EXPECT_EQ(files_in_folder(), 0);
  EXPECT_ERROR(AtomicFile{path / "inside"}, Error, "inside: No such file or directory");
  fs::create_directory(path);
  EXPECT_ERROR(AtomicFile(path).commit(), Error, "data: Is a directory");
  EXPECT_EQ(files_in_folder(), 1);
}

class Safetensors : public Files {
 protected:
  static std::string length_field(uint64_t length) {
    return {std::bit_cast<std::array<char, 8>>(length).data(), 8};
  }

  Weights read_bytes(const std::string& bytes) const {
    write_file(path, bytes);
    return read_safetensors(path);
  }

  Weights read(const std::string& header, const std::string& data = "") const {
    return read_bytes(length_field(header.size()) + header + data);
  }

  /// A member of a header. All but the name are JSON text.
  static std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                           std::string_view offsets) {
    return fmt::format(R"("{}":{{"dtype":{},"shape":{},"data_offsets":{}}})", name, dtype, shape,
                       offsets);
  }

  /// Reads a file of one tensor, "w", and four bytes of data.
  Weights read_one(std::string_view dtype, std::string_view shape, std::string_view offsets) const {
    return read("{" + entry("w", dtype, shape, offsets) + "}", "abcd");
  }
};

TEST_F(Safetensors, EveryTypeAndLayoutSurvivesARoundTrip) {
  const UseRandomKey key(1);
  Weights written{{"scalar", LazyTensor::of(full({}, 3))},
                  {"empty", LazyTensor::of(zeros({2, 0}))},
                  {"\"[[[[\\ é\n", LazyTensor::of(ones({1}).expand({3}))}};
  for (const DType dtype : all_types) {
    written[fmt::to_string(dtype)] = LazyTensor::of(relu(50 * randn({3, 5})).to(dtype).transpose());
  }
  write_safetensors(path, written);
  const Weights loaded = read_safetensors(path);
  EXPECT_EQ(loaded.size(), written.size());
  for (const auto& [name, lazy] : written) {
    EXPECT_TRUE(same_bits(loaded.at(name).read(), lazy.read())) << name;
  }
}

TEST_F(Safetensors, FileWrittenByThePythonLibraryIsRead) {
  for (const DType dtype : all_types) {
    EXPECT_TRUE(
        same_bits(reference(fmt::format("type/{}", dtype)), arange(15).view({3, 5}).to(dtype)));
  }
}

TEST_F(Safetensors, WrittenTensorsAreAlignedForReadersThatMapTheFile) {
  write_safetensors(path, {{"a", LazyTensor::of(tensor<uint8_t>({'x'}))},
                           {"b", LazyTensor::of(tensor({0x64636261}))}});
  const std::string header = R"({"__metadata__":{"format":"pt"},)"
                             R"("a":{"data_offsets":[4,5],"dtype":"U8","shape":[1]},)"
                             R"("b":{"data_offsets":[0,4],"dtype":"I32","shape":[1]}})";
  EXPECT_EQ(read_file(path), length_field(144) + fmt::format("{:144}abcdx", header));
}

TEST_F(Safetensors, FileMayHoldNoTensors) {
  write_safetensors(path, {});
  EXPECT_TRUE(read_safetensors(path).empty());
}

TEST_F(Safetensors, TimeToOpenIsNotQuadraticInTheNumberOfTensors) {
  const auto processor_time_for = [&](int count) {
    std::string header = "{";
    for (int i = 0; i < count; ++i) {
      header += entry(std::to_string(i), R"("U8")", "[0]", "[0,0]") + ",";
    }
    header.back() = '}';
    const std::clock_t start = std::clock();
    EXPECT_EQ(read(header).size(), count);
    return std::clock() - start;
  };
  const std::clock_t few = processor_time_for(2500);
  EXPECT_LT(processor_time_for(16 * 2500), 80 * few);  // Linear is 16 times, and quadratic 256.
}

TEST_F(Safetensors, TensorsAreReadOnDemandFromTheFileThatWasOpened) {
  write_safetensors(path, {{"w", LazyTensor::of(ones({4}))}});
  const Weights replaced = read_safetensors(path);
  write_safetensors(path, {{"w", LazyTensor::of(zeros({4}))}});
  const Weights shortened = read_safetensors(path);
  fs::resize_file(path, fs::file_size(path) - 1);
  EXPECT_TRUE(same_bits(replaced.at("w").read(), ones({4})));
  EXPECT_ERROR(shortened.at("w").read(), InputError, "is truncated");
}

TEST_F(Safetensors, AnyByteButZeroIsTrue) {
  EXPECT_TRUE(same_bits(read_one(R"("BOOL")", "[4]", "[0,4]").at("w").read(), ones({4}, boolean)));
}

TEST_F(Safetensors, FileCutAnywhereIsCalledTruncated) {
  write_safetensors(path, {{"a", LazyTensor::of(ones({3}))}, {"b", LazyTensor::of(arange(2))}});
  const std::string whole = read_file(path);
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_ERROR(read_bytes(whole.substr(0, size)), InputError, "it is truncated") << size;
  }
  EXPECT_ERROR(read_bytes(whole + "x"), InputError, "too long: its tensors take 28 bytes");
}

TEST_F(Safetensors, OtherKindsOfFileAreRecognized) {
  EXPECT_ERROR(read_bytes("version https://git-lfs.github.com/spec/v1"), InputError,
               "git lfs pull");
  EXPECT_ERROR(read_bytes("PK\3\4 and the rest of an archive"), InputError, "it is a pickle");
  EXPECT_ERROR(read_bytes("\x80\2 and the rest of a pickle"), InputError, "it is a pickle");
  EXPECT_ERROR(read_bytes(length_field(UINT64_MAX)), InputError, "the limit is 100000000");
}

TEST_F(Safetensors, HeaderThatIsNoJsonObjectIsRefused) {
  for (const char* header : {"", "{", "[]", "7", "{} {}", "{\"\xFF\":1}"}) {
    EXPECT_ERROR(
        read(header), InputError,
        path.string() + " is not a valid safetensors file: its header is not a JSON object")
        << header;
  }
  EXPECT_ERROR(read(std::string(1'000'000, '[')), InputError, "nests more than 3 deep");
}

TEST_F(Safetensors, MalformedEntryIsNamedWithItsFault) {
  const char* bytes = R"("U8")";
  EXPECT_ERROR(read(R"({"w":7})"), InputError, "the tensor 'w': it has no dtype");
  EXPECT_ERROR(read(R"({"w":{"dtype":"U8","shape":[]}})"), InputError, "its data_offsets is not");
  EXPECT_ERROR(read_one("8", "[4]", "[0,4]"), InputError, "it has no dtype");
  EXPECT_ERROR(read_one(R"("U16")", "[2]", "[0,4]"), InputError, R"("U16" is not supported)");
  for (const char* shape : {"4", "[-4]", "[4.0]", R"(["4"])", "[9223372036854775808]"}) {
    EXPECT_ERROR(read_one(bytes, shape, "[0,4]"), InputError, "shape is not a list") << shape;
  }
  EXPECT_ERROR(read_one(bytes, "[4,1,1,1,1,1,1,1,1]", "[0,4]"), InputError, "at most 8 dimensions");
  EXPECT_ERROR(read_one(bytes, "[4294967296,4294967296]", "[0,0]"), InputError,
               "too many elements");
  EXPECT_ERROR(read_one(bytes, "[4]", "[0,4,4]"), InputError, "data_offsets are not a pair");
  EXPECT_ERROR(read_one(bytes, "[4]", "[4,0]"), InputError, "u8(4) does not take -4 bytes");
  EXPECT_ERROR(read_one(bytes, "[3]", "[0,4]"), InputError, "u8(3) does not take 4 bytes");
}

TEST_F(Safetensors, TensorsMustCoverTheDataExactlyOnce) {
  const auto read_with_second = [&](std::string_view name, std::string_view offsets) {
    return read(fmt::format("{{{},{}}}", entry("a", R"("U8")", "[2]", "[0,2]"),
                            entry(name, R"("U8")", "[2]", offsets)),
                "abcd");
  };
  EXPECT_EQ(read_with_second("b", "[2,4]").size(), 2);
  EXPECT_ERROR(read_with_second("b", "[1,3]"), InputError, "'b' overlaps another or leaves a gap");
  EXPECT_ERROR(read_with_second("b", "[3,5]"), InputError, "'b' overlaps another or leaves a gap");
  EXPECT_ERROR(read_with_second("a", "[2,4]"), InputError, "'a' overlaps another or leaves a gap");
}

TEST_F(Safetensors, WriteThatFailsLeavesTheOldFile) {
  write_file(path, "old");
  const LazyTensor fine = LazyTensor::of(ones({2}));
  const LazyTensor misdeclared{{3}, f32, fine.read};
  EXPECT_ERROR(write_safetensors(path, {{"a", fine}, {"b", misdeclared}}), ShapeError,
               "'b' is (2), not (3) as declared");
  EXPECT_ERROR(write_safetensors(path, {{"__metadata__", fine}}), InputError, "cannot be called");
  EXPECT_ERROR(write_safetensors(path, {{"\xFF", fine}}), InputError, "is not UTF-8");
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(files_in_folder(), 1);
}

}  // namespace
}  // namespace troupe::test
