#include "store/weight_cache.hpp"

#include <gtest/gtest.h>

#include "support/files.hpp"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;

void put_weight(pipeline::WeightCache& cache, uint64_t origin, int64_t elements = 1000) {
  const pipeline::MemoryLayout layout{
      .slots = {{.dtype = DType::f32, .shape = {elements}, .strides = {1}}}};
  const auto weight = std::make_shared<pipeline::KeptTensor>(layout);
  weight->write(0, std::vector<std::byte>(layout.bytes()));
  if (cache.add(origin, weight)) cache.write(origin);
}

TEST(WeightCache, StaysWithinItsSizeByDroppingWhatWasUsedLongestAgo) {
  const TempDir folder;
  write_file(folder / "notes.txt", std::string(20'000, 'x'));
  pipeline::WeightCache cache(folder.path(), 10'000);
  put_weight(cache, 1);
  put_weight(cache, 2);
  for (const fs::directory_entry& file : fs::directory_iterator(folder.path())) {
    fs::last_write_time(file, file.last_write_time() - std::chrono::hours(1));
  }
  EXPECT_NE(cache.read(1), nullptr);
  put_weight(cache, 3);
  put_weight(cache, 4, 5000);
  for (const uint64_t origin : {1, 2, 3, 4})
    EXPECT_EQ(cache.contains(origin), origin % 2 == 1) << origin;
  EXPECT_TRUE(fs::exists(folder / "notes.txt"));
}

TEST(WeightCache, ServesNoFileThatIsCutShortChangedOrRenamed) {
  const TempDir folder;
  pipeline::WeightCache cache(folder.path(), 1 << 20);
  put_weight(cache, 1, 4);
  const fs::path file = *fs::directory_iterator(folder.path());
  const std::string whole = read_file(file);
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string changed = whole;
    changed[i] ^= 0x40;
    for (const std::string& bytes : {changed, whole.substr(0, i)}) {
      write_file(file, bytes);
      EXPECT_EQ(cache.read(1), nullptr) << i;
    }
  }
  write_file(folder / "0000000000000002.weight", whole);
  EXPECT_EQ(cache.read(2), nullptr);
  write_file(file, whole);
  EXPECT_NE(cache.read(1), nullptr);
}

TEST(WeightCache, OfSizeZeroWritesNothing) {
  const TempDir folder;
  pipeline::WeightCache cache(folder / "cache", 0);
  put_weight(cache, 1);
  EXPECT_FALSE(fs::exists(folder / "cache"));
}

}  // namespace
}  // namespace troupe::test
