#include "net/credentials.hpp"

#include <future>

#include "support/expect.hpp"
#include "support/files.hpp"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;

TEST(Credentials, RacingFirstUsesAllGetTheSamePrivateOnes) {
  std::vector<std::future<Credentials>> racers(8);
  for (auto& racer : racers)
    racer = std::async(std::launch::async, [] { return Credentials::load(); });
  for (auto& racer : racers) EXPECT_EQ(racer.get().key, Credentials::load().key);

  const fs::path folder = Credentials::default_folder();
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    EXPECT_EQ(file.status().permissions(), fs::perms::owner_read | fs::perms::owner_write);
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.parent_path()), {}), 1)
      << "no draft is left";
}

TEST(Credentials, AreNeverOverwritten) {
  const TempDir folder;
  write_file(folder / "notes.txt", "mine");
  EXPECT_FALSE(Credentials::create(folder.path()));
  EXPECT_EQ(read_file(folder / "notes.txt"), "mine");
}

TEST(Credentials, FaultyOnesAreRefusedByName) {
  const TempDir folder;
  const fs::path ours = folder / "ours";
  EXPECT_ERROR(Credentials::load(ours), InputError, "ours/authority.pem");
  ASSERT_TRUE(Credentials::create(ours) && Credentials::create(folder / "theirs/"));

  fs::permissions(ours / "key.pem", fs::perms::others_read, fs::perm_options::add);
  EXPECT_ERROR(Credentials::load(ours), InputError, "other users have access");
  write_file(ours / "authority.pem", read_file(folder / "theirs/authority.pem"));
  EXPECT_ERROR(Credentials::load(ours), InputError, "different clusters");
  write_file(ours / "key.pem", "");
  EXPECT_ERROR(Credentials::load(ours), InputError, "key.pem is damaged");
}

}  // namespace
}  // namespace troupe::test
