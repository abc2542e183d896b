#include "cli/harness.h"

#include <algorithm>
#include <cstring>

#include "support/must.h"
#include "util/bytes.h"

namespace statecache::test {

Words operator+(Words left, const Words& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

std::string safetensors_file(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header).append(data);
}

std::string to_safetensors(const Tensors& tensors) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  std::string data;
  for (const Tensor& tensor : tensors) {
    std::string dtype(to_string(tensor.dtype));
    std::transform(dtype.begin(), dtype.end(), dtype.begin(), ::toupper);
    header[tensor.name] = {{"dtype", dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
    data += util::as_text(tensor.bytes);
  }
  return safetensors_file(header.dump(), data);
}

Tensors from_safetensors(const std::string& file) {
  uint64_t length = 0;
  file.copy(reinterpret_cast<char*>(&length), sizeof length);
  Json header = Json::parse(file.substr(sizeof length, length));
  header.erase("__metadata__");
  Tensors tensors;
  size_t total_bytes = sizeof length + length;
  for (const auto& item : header.items()) {
    const Json& entry = item.value();
    const auto offsets = entry.at("data_offsets").get<Shape>();
    const size_t offset = sizeof length + length + offsets.at(0);
    const util::Bytes bytes =
        util::as_bytes(std::string_view(file).substr(offset, offsets.at(1) - offsets.at(0)));
    tensors.push_back({item.key(),
                       must(parse_dtype(entry.at("dtype").get<std::string>())),
                       entry.at("shape").get<Shape>(),
                       {bytes.begin(), bytes.end()}});
    EXPECT_EQ(offset % size_of(tensors.back().dtype), 0U) << item.key() << " isn't aligned";
    total_bytes += bytes.size();
  }
  EXPECT_EQ(total_bytes, file.size());
  return tensors;
}

Tensors by_name(Tensors tensors) {
  std::sort(tensors.begin(), tensors.end(), [](const Tensor& a, const Tensor& b) { return a.name < b.name; });
  return tensors;
}

std::string manifest_text(std::string_view tensors, std::string_view fields) {
  return std::string(R"({"version": 1, "identity": {"weights": "test"}, )")
      .append(fields)
      .append(R"("tensors": [)")
      .append(tensors)
      .append("]}");
}

::testing::AssertionResult refused(const ProcessResult& result, int status, std::string_view text) {
  if (result.status == status && result.out.empty() && result.err.find(text) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << "expected status " << status << " and \"" << text << "\", got status " << result.status
         << "\nout: " << result.out << "\nerr: " << result.err;
}

std::string CliFixture::write(std::string_view name, std::string_view content) const {
  write_file(dir_.path(name), content);
  return dir_.path(name);
}

Json CliFixture::cli_json(const Words& words, int status) const {
  const ProcessResult result = cli(words + Words{"--json"});
  EXPECT_EQ(result.status, status) << result.out << result.err;
  EXPECT_EQ(result.out.find('\n'), result.out.size() - 1) << result.out;
  Json json = Json::parse(result.out);
  EXPECT_EQ(json.at("ok"), status <= 1);
  return json;
}

}  // namespace statecache::test
