#include "compat/frozen.h"

#include <filesystem>
#include <fstream>
#include <numeric>

#include "support/must.h"
#include "support/tensors.h"
#include "util/sha256.h"

namespace statecache::test {

INSTANTIATE_TEST_SUITE_P(Release, Frozen, ::testing::Values("v1", "v2"),
                         [](const auto& folder) { return folder.param; });

void expect_covers(const Json& answer, const Json& recorded, const std::string& place) {
  if (recorded.is_object()) {
    for (auto field = recorded.begin(); field != recorded.end(); ++field) {
      ASSERT_TRUE(answer.contains(field.key())) << place << " lacks " << field.key() << ": " << answer;
      expect_covers(answer.at(field.key()), field.value(), place + "." + field.key());
    }
  } else if (recorded.is_array()) {
    ASSERT_TRUE(answer.is_array() && answer.size() == recorded.size()) << place << " is " << answer;
    for (size_t i = 0; i < recorded.size(); ++i) {
      expect_covers(answer[i], recorded[i], place + "[]");
    }
  } else {
    EXPECT_TRUE(recorded.is_null() || answer == recorded ||
                recorded == std::string("<") + answer.type_name() + ">")
        << place << " is " << answer << ", and was " << recorded;
  }
}

std::string sha256_hex(std::string_view bytes) {
  return to_hex(util::Sha256().raw(util::as_bytes(bytes)).finish());
}

Frozen::Frozen() : daemon_({.arguments = {"--capacity", "1GiB"}, .started = false}) {
  namespace fs = std::filesystem;
  fs::copy(path_of("store"), daemon_.data_dir(), fs::copy_options::recursive);
  std::ifstream directories(path_of("empty-directories.txt"));
  for (std::string name; std::getline(directories, name);) {
    fs::create_directories(daemon_.data_dir() + "/" + name);
  }
}

std::string Frozen::path_of(const std::string& name) {
  return STATECACHE_COMPAT_DIR "/" + GetParam() + "/" + name;
}

Json Frozen::json_of(const std::string& name) {
  return Json::parse(read_file(path_of(name)));
}

Manifest Frozen::manifest_of(const std::string& name) {
  return must(Manifest::parse(json_of("manifests.json").at(name).dump()));
}

Prompt Frozen::prompt_of(const Json& read) {
  const Json& fields = read.at("prompt");
  Prompt prompt;
  fields.at("tokens").get_to(prompt.tokens);
  fields.at("salt").get_to(prompt.salt);
  for (const Json& mark : fields.at("marks")) {
    prompt.marks.push_back({mark.at(0), mark.at(1), mark.at(2)});
  }
  return prompt;
}

void Frozen::expect_read(const std::string& address, const Json& read) {
  SCOPED_TRACE(read.dump().substr(0, 200));
  ClientOptions options = Daemon::client_options(address);
  read.at("namespace").get_to(options.namespace_name);
  const Client client(options);
  const Manifest manifest = manifest_of(read.at("manifest"));
  const std::vector<std::string> keys = {read.value("key", "")};
  const Hit hit = read.contains("key") ? std::move(must(client.get_blocks(manifest, keys)).at(0))
                                       : must(client.lookup(manifest, prompt_of(read)));
  ASSERT_EQ(hit.tokens(), read.at("tokens").get<uint64_t>());
  if (read.contains("reason")) {
    EXPECT_EQ(to_string(hit.match().reason), read.at("reason").get<std::string>());
  }
  if (hit.tokens() == 0) {
    return;
  }
  EXPECT_EQ(to_hex(hit.match().prefix_id), read.at("prefix_id").get<std::string>());
  const Json& expected = read.at("tensors");
  Tensors tensors;
  for (const TensorSpec& spec : manifest.tensors()) {
    ASSERT_EQ(hit.has_tensor(spec.name), expected.contains(spec.name)) << spec.name;
    if (expected.contains(spec.name)) {
      const auto shape = expected.at(spec.name).at("shape").get<Shape>();
      const size_t bytes =
          std::accumulate(shape.begin(), shape.end(), size_t{size_of(spec.dtype)}, std::multiplies());
      tensors.push_back({spec.name, spec.dtype, shape, std::vector<std::byte>(bytes)});
    }
  }
  for (const Tensor& tensor : must(read_like(hit, tensors))) {
    EXPECT_EQ(sha256_hex(util::as_text(tensor.bytes)),
              expected.at(tensor.name).at("sha256").get<std::string>())
        << tensor.name;
  }
}

void Frozen::expect_store() const {
  for (const Json& read : json_of("reads.json")) {
    if (read.value("only", "store") == "store") {
      expect_read(daemon_.socket(), read);
    }
  }
  EXPECT_TRUE(eventually([&] { return daemon_.stat("pins") == 1; }));
  EXPECT_EQ(daemon_.stat("damaged_files"), 0U);
}

}  // namespace statecache::test
