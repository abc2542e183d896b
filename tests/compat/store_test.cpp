// A released version's store and ids, and a later version's store.
#include <gmock/gmock.h>

#include <filesystem>
#include <map>

#include "compat/frozen.h"
#include "support/assertions.h"
#include "support/tensors.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::Not;

std::map<std::string, std::string> digests_under(const std::string& directory) {
  std::map<std::string, std::string> digests;
  for (const auto& entry : fs::recursive_directory_iterator(directory)) {
    digests[entry.path()] = entry.is_directory() ? "" : sha256_hex(read_file(entry.path()));
  }
  return digests;
}

ProcessResult fsck(const Daemon& daemon, const std::string& mode) {
  return run_program({program_path("statecached"), "--fsck", mode, "--data-dir", daemon.data_dir()});
}

TEST_P(Frozen, ManifestsKeepTheirIds) {
  const Json ids = json_of("manifest-ids.json");
  ASSERT_EQ(ids.size(), json_of("manifests.json").size());
  for (const auto& [name, id] : ids.get<std::map<std::string, std::string>>()) {
    EXPECT_EQ(to_hex(manifest_of(name).id()), id) << name;
    EXPECT_EQ(to_hex(must(Manifest::parse(manifest_of(name).to_json())).id()), id) << name;
  }
}

TEST_P(Frozen, NewPutsGetTheSameKeys) {
  const Daemon empty;
  int compared = 0;
  for (const Json& read : json_of("reads.json")) {
    // Only a lone put's nodes are sure to begin where they did then.
    if (read.at("manifest") == "batched" && read.at("reason") == "complete") {
      const Manifest manifest = manifest_of("batched");
      must(put_state(empty.client(), manifest, prompt_of(read)));
      EXPECT_EQ(to_hex(must(empty.client().probe(manifest, prompt_of(read))).prefix_id),
                read.at("prefix_id").get<std::string>());
      ++compared;
    }
  }
  EXPECT_GT(compared, 0);
}

TEST_P(Frozen, ASaltIsClearedFromStateWithOrWithoutATag) {
  daemon_.start();
  const auto stored_tokens = [&](bool is_salted) {
    uint64_t tokens = 0;
    for (const Json& read : json_of("reads.json")) {
      if (read.at("namespace") == "default" && read.contains("prompt") &&
          is_salted == (read["prompt"].at("salt") == "tenant \u00e9")) {
        tokens += must(daemon_.client().probe(manifest_of(read.at("manifest")), prompt_of(read))).tokens;
      }
    }
    return tokens;
  };
  const uint64_t others = stored_tokens(false);
  ASSERT_GT(stored_tokens(true), 0);
  EXPECT_THAT(daemon_.admin("clear --salt 'tenant \u00e9'"), HasSubstr(R"("ok":true)"));
  EXPECT_EQ(stored_tokens(true), 0);
  EXPECT_EQ(stored_tokens(false), others);
}

INSTANTIATE_TEST_SUITE_P(Release, FrozenSinceV2, ::testing::Values("v2"),
                         [](const auto& folder) { return folder.param; });

TEST_P(FrozenSinceV2, AUsersStateIsFoundByItsTags) {
  for (const bool has_index : {true, false}) {
    SCOPED_TRACE(has_index ? "from the index" : "from the footers");
    Daemon daemon({.arguments = {"--capacity", "1GiB"}, .started = false});
    fs::copy(daemon_.data_dir(), daemon.data_dir(), fs::copy_options::recursive);
    if (!has_index) {
      fs::remove_all(daemon.data_dir() + "/index");
    }
    daemon.start();
    EXPECT_THAT(daemon.admin("clear --salt ann"), HasSubstr(R"("ok":true)"));
    int cleared = 0;
    for (Json read : json_of("reads.json")) {
      if (read.value("user_salt", "") == "ann") {
        read["tokens"] = 0;
        read.erase("reason");
        ++cleared;
      }
      if (read.value("only", "store") == "store") {
        expect_read(daemon.socket(), read);
      }
    }
    EXPECT_GT(cleared, 0);
  }
}

TEST_P(Frozen, TheStoreIsServedFromItsIndex) {
  daemon_.start();
  expect_store();
  EXPECT_EQ(daemon_.stat("index_rebuilds"), 0U);
  // A file that can't be read is ignored with a warning.
  EXPECT_THAT(daemon_.stop().err, Not(HasSubstr("warning")));
}

TEST_P(Frozen, TheStoreIsServedWithoutItsIndex) {
  fs::remove_all(daemon_.data_dir() + "/index");
  // As after a crash in the middle of the clear: only its rule keeps these from coming back.
  fs::copy(path_of("cleared"), daemon_.data_dir(), fs::copy_options::recursive);
  daemon_.start();
  expect_store();
  EXPECT_EQ(daemon_.stat("index_rebuilds"), 1U);
}

TEST_P(Frozen, TheStoreTakesNewPuts) {
  daemon_.start();
  const Manifest manifest = manifest_of("hybrid");
  const Prompt prompt = make_prompt(30);
  must(put_state(daemon_.client(), manifest, prompt));
  daemon_.stop();
  EXPECT_EQ(fsck(daemon_, "check").status, 0);
  daemon_.start();
  expect_store();
  const Tensors state = make_state(manifest, prompt);
  EXPECT_EQ(must(read_like(must(daemon_.client().lookup(manifest, prompt)), state)), state);
}

TEST_P(Frozen, FsckFindsNoFaultAndChangesNothing) {
  const auto before = digests_under(daemon_.data_dir());
  const ProcessResult checked = fsck(daemon_, "check");
  EXPECT_EQ(checked.status, 0) << checked.out << checked.err;
  EXPECT_EQ(digests_under(daemon_.data_dir()), before);
}

TEST_P(Frozen, ALaterVersionsStoreIsRefusedAndLeftUntouched) {
  // It may lack what this version would create, and hold what this version would delete.
  write_file(daemon_.data_dir() + "/FORMAT", "statecache store 1000\nmore: fields\n");
  write_file(daemon_.data_dir() + "/manifests/later.json", R"({"version": 1000})");
  write_file(daemon_.block_files().at(0), "another layout");
  fs::rename(daemon_.data_dir() + "/index", daemon_.data_dir() + "/catalog");
  const auto before = digests_under(daemon_.data_dir());
  EXPECT_FALSE(daemon_.try_start());
  for (const ProcessResult& result :
       {daemon_.process().wait(), fsck(daemon_, "check"), fsck(daemon_, "repair")}) {
    EXPECT_NE(result.status, 0);
    EXPECT_THAT(result.out + result.err, HasSubstr("format version 1000, newer"));
  }
  EXPECT_EQ(digests_under(daemon_.data_dir()), before);
}

}  // namespace
}  // namespace statecache::test
