// Salts, times to live, and the ways to name a manifest or a prompt.
#include <unistd.h>

#include <filesystem>

#include "admin/fixture.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;

Prompt salted(std::string salt, uint64_t tokens = 200) {
  Prompt prompt = make_prompt(tokens);
  prompt.salt = std::move(salt);
  return prompt;
}

Manifest labelled(const std::string& label, const std::string& weights) {
  Json fields = Json::parse(small_manifest(weights).to_json());
  fields["label"] = label;
  return must(Manifest::parse(fields.dump()));
}

class Control : public AdminFixture {
 protected:
  void put_block(const std::string& key, const PutOptions& options) const {
    const Tensors state = make_state(manifest_, make_prompt(64));
    const std::vector<TensorSource> sources = sources_of(state);
    const KeyedBlock blocks[] = {{.key = key, .tokens = 64, .sources = sources},
                                 {.key = key + "+", .parent = key, .tokens = 64, .sources = sources}};
    must(client_.put_blocks(manifest_, blocks, options));
  }
  bool has_block(const std::string& key) const {
    return must(client_.probe_blocks(manifest_, {&key, 1})).at(0) > 0;
  }
};

TEST_F(Control, ClearingASaltTakesAllOfThatUsersStateAndNoOthers) {
  const Manifest other = small_manifest("other");
  for (const char* salt : {"ann", "bob", ""}) {
    store(salted(salt));
    store(salted(salt, 300));
    must(put_state(client_, other, salted(salt)));
    put_block(std::string("of ") + salt, {.user_salt = salt});
  }
  must(put_state(client_, manifest_, salted("ann with an adapter"), {.user_salt = "ann"}));
  raw("pin " + id_of(salted("ann")));
  // The tags must come back from the files alone.
  daemon_.stop();
  std::filesystem::remove_all(daemon_.data_dir() + "/index");
  daemon_.start();

  EXPECT_GT(cli_json({"clear", "--salt", "ann"}).at("removed_files"), 0);
  daemon_.kill();
  daemon_.start();
  for (const std::string salt : {"ann", "bob", ""}) {
    const bool stays = salt != "ann";
    EXPECT_EQ(stored_tokens(salted(salt, 300)), stays ? 300 : 0);
    EXPECT_EQ(must(client_.probe(other, salted(salt))).tokens, stays ? 200 : 0);
    EXPECT_EQ(has_block("of " + salt + "+"), stays);
  }
  EXPECT_EQ(stored_tokens(salted("ann with an adapter")), 0);
  store(salted("ann"));
  EXPECT_EQ(stored_tokens(salted("ann")), 200);
}

TEST_F(Control, ALeasedFileOfAClearedSaltDoesNotComeBackWithARebuild) {
  store(salted("ann"));
  const Hit hit = must(client_.lookup(manifest_, salted("ann")));
  raw("clear --salt ann");
  store(salted("ann", 50));
  ASSERT_EQ(daemon_.block_files().size(), 2);
  daemon_.kill();
  std::filesystem::remove_all(daemon_.data_dir() + "/index");
  daemon_.start();
  ASSERT_TRUE(eventually([&] { return daemon_.block_files().size() == 1; }));
  EXPECT_EQ(stored_tokens(salted("ann")), 50);
}

TEST_F(Control, ASaltCanBeClearedInOneNamespaceAndStaysOutOfTheLog) {
  const Client other = client_named("engine", "other");
  store(salted("s3cret"));
  must(put_state(other, manifest_, salted("s3cret")));
  cli_json({"clear", "--salt", "s3cret", "--namespace", "other"});
  EXPECT_EQ(must(other.probe(manifest_, salted("s3cret"))).tokens, 0);
  EXPECT_EQ(stored_tokens(salted("s3cret")), 200);
  EXPECT_FALSE(holds(daemon_.stop().err, "s3cret"));
}

TEST_F(Control, APutThatWasInFlightCantBringAClearedSaltBack) {
  for (const std::string salt : {"ann", "bob"}) {
    const Tensors state = make_state(manifest_, salted(salt));
    const TensorOffer offer{"key"};
    Put put = must(client_.begin_put(manifest_, salted(salt), {&offer, 1}));
    must(put.write(sources_of(state)));
    raw("clear --salt ann");
    EXPECT_EQ(put.commit().has_value(), salt != "ann");
  }
  EXPECT_EQ(stored_tokens(salted("ann")), 0);
}

TEST_F(Control, NoMistakeIsLedToAll) {
  store(prompt_);
  for (const Words& words :
       {Words{"clear"}, {"clear", "--al"}, {"clear", "--salt", ""}, {"clear", "--slat", "x"}}) {
    const ProcessResult result = cli(words);
    EXPECT_EQ(result.status, 2);
    EXPECT_FALSE(holds(result.err, "--all"));
  }
  EXPECT_FALSE(holds(raw("clear --al").at("error"), "did you mean '--all'"));
  EXPECT_TRUE(refused(cli({"clear", "--all", "--salt", "x"}), 2, "--all can't be combined with other flags"));
  EXPECT_EQ(stored_tokens(prompt_), 200);
}

TEST_F(Control, APutsTimeToLiveTakesOnlyWhatItAddedAlsoAfterARestart) {
  store(prompt_);
  must(put_state(client_, manifest_, make_prompt(400), {.time_to_live = 1500ms}));
  must(put_state(client_, manifest_, make_prompt(100, 2), {.time_to_live = 1h}));
  put_block("brief", {.time_to_live = 1500ms});
  daemon_.stop();
  daemon_.start();
  ASSERT_TRUE(eventually([&] { return stored_tokens(make_prompt(400)) == 200 && !has_block("brief"); }));
  EXPECT_EQ(must(client_.probe(manifest_, make_prompt(400))).reason, StopReason::Expired);
  EXPECT_EQ(stored_tokens(make_prompt(100, 2)), 100);
  EXPECT_FALSE(put_state(client_, manifest_, make_prompt(500), {.time_to_live = -1s}));
}

TEST_F(Control, ANamespaceHasItsOwnTimeToLive) {
  const std::string grant = "write = ['user:" + std::to_string(::getuid()) + "']\n";
  write("statecached.toml", "time_to_live = '1s'\n[namespaces.default]\ntime_to_live = 'never'\n" + grant +
                                "[namespaces.usual]\n" + grant + "[namespaces.long]\ntime_to_live = '1h'\n" +
                                grant);
  ASSERT_EQ(raw("reload").at("ok"), true);
  const Client lasting = client_named("engine", "long");
  const Client usual = client_named("engine", "usual");
  store(prompt_);
  must(put_state(lasting, manifest_, prompt_));
  must(put_state(usual, manifest_, prompt_));
  ASSERT_TRUE(eventually([&] { return must(usual.probe(manifest_, prompt_)).tokens == 0; }));
  EXPECT_EQ(stored_tokens(prompt_), 200);
  EXPECT_EQ(must(lasting.probe(manifest_, prompt_)).tokens, 200);

  write("statecached.toml",
        "[namespaces.default]\n" + grant + "[namespaces.long]\ntime_to_live = '1s'\n" + grant);
  ASSERT_EQ(raw("reload").at("ok"), true);
  ASSERT_TRUE(eventually([&] { return must(lasting.probe(manifest_, prompt_)).tokens == 0; }));
  EXPECT_EQ(stored_tokens(prompt_), 200);

  write("statecached.toml", "[namespaces.default]\ntime_to_live = 'soon'\n");
  EXPECT_TRUE(holds(raw("reload").at("error"), "time_to_live"));
}

TEST_F(Control, AManifestGoesByItsLabelItsIdOrWhatManifestsPrinted) {
  const Manifest chat = labelled("org/chat 8B", "chat");
  must(put_state(client_, chat, prompt_));
  const std::string id = to_hex(chat.id());
  const std::string table = cli({"manifests"}).out;
  const Words names = {"org/chat 8B",
                       id.substr(0, 6),
                       table.substr(table.find('\n') + 1),
                       write("table.txt", table),
                       write("list.json", cli({"manifests", "--json"}).out),
                       write("one.json", cli({"manifests", id, "--json"}).out)};
  store(make_prompt(100));
  const std::string tokens = naming(prompt_).back();
  for (const std::string& name : names) {
    EXPECT_EQ(cli_json({"lookup", "--manifest", name, "--tokens", tokens}).at("tokens"), 200) << name;
    EXPECT_EQ(cli_json({"list", "--manifest", name}).at("prefixes").at(0).at("manifest"), id) << name;
    EXPECT_EQ(cli_json({"size", "--manifest", name, "--prompt-tokens", "32k"}).at("raw_bytes"), 32768 * 128);
  }
  EXPECT_TRUE(refused(cli({"clear", "--manifest", "org/chat 7B"}), 2, "did you mean 'org/chat 8B'?"));
  EXPECT_TRUE(refused(cli({"clear", "--manifest", write("two.txt", cli({"manifests"}).out)}), 2,
                      "it lists 2 manifests"));
  must(put_state(client_, labelled("org/chat 8B", "tuned"), prompt_));
  EXPECT_TRUE(refused(cli({"clear", "--manifest", "org/chat 8B"}), 2, "2 manifests have the label"));
}

TEST_F(Control, NoManifestIsNeededWhereOnlyOneFits) {
  const Words lookup = {"lookup", "--tokens", naming(prompt_).back()};
  EXPECT_TRUE(refused(cli(lookup), 2, "--manifest is required, since the namespace holds no manifest"));
  store(prompt_);
  EXPECT_EQ(cli_json({"size", "--prompt-tokens", "1.5k"}).at("prompt_tokens"), 1536);
  must(put_state(client_, small_manifest("other"), branch(prompt_, 3, 200)));
  EXPECT_EQ(cli_json(lookup).at("tokens"), 200);
  EXPECT_TRUE(refused(cli({"size", "--prompt-tokens", "1"}), 2, "2 manifests could apply"));
  must(put_state(client_, small_manifest("third"), prompt_));
  EXPECT_TRUE(refused(cli({"evict", lookup[1], lookup[2]}), 2, "2 manifests could apply"));
}

TEST_F(Control, TokensMayBeAnEnginesAnswer) {
  store(Prompt({5, 6, 7}));
  for (const char* answer :
       {R"({"count": 3, "max_model_len": 4096, "tokens": [5, 6, 7], "token_strs": null})",
        R"({"tokens": [{"id": 5, "piece": "a"}, {"id": 6, "piece": "{"}, {"id": 7, "piece": [200]}]})",
        R"({"input_ids": [[5, 6, 7]], "attention_mask": [[1, 1, 1]]})"}) {
    EXPECT_EQ(cli_json({"lookup", "--tokens", write("answer.json", answer)}).at("tokens"), 3) << answer;
  }
  EXPECT_TRUE(refused(cli({"lookup", "--tokens", write("answer.json", R"({"error": "no such model"})")}), 2,
                      "no such model"));
}

}  // namespace
}  // namespace statecache::test
