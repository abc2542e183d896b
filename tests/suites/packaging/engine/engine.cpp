// Stores one prompt's rows, and reads back those that a second prompt shares. Uses only the public API.
#include <statecache/client.h>

#include <algorithm>
#include <iostream>
#include <numeric>

namespace {

using namespace statecache;

int fail(const Error& error) {
  std::cerr << to_string(error.code) << ": " << error.message << '\n';
  return 1;
}

}  // namespace

int main() {
  const auto manifest = Manifest::parse(R"({"version": 1, "identity": {"weights": "outside"}, "tensors": [
      {"name": "key", "role": "key", "dtype": "f32", "shape": ["batch", 1, "prefix_tokens", 32]}]})");
  if (!manifest) {
    return fail(manifest.error());
  }
  std::vector<float> rows(size_t{4} * 32);
  std::iota(rows.begin(), rows.end(), 1.0F);
  const TensorSource sources[] = {
      {.name = "key", .data = rows.data(), .dtype = DType::F32, .shape = {1, 1, 4, 32}}};
  const Client client;
  if (const auto put = client.put(*manifest, Prompt({1, 2, 3, 4}), sources); !put) {
    return fail(put.error());
  }

  const auto hit = client.lookup(*manifest, Prompt({1, 2, 3, 9}));
  if (!hit) {
    return fail(hit.error());
  }
  std::vector<float> restored(size_t{3} * 32);
  const TensorBuffer buffers[] = {
      {.name = "key", .data = restored.data(), .dtype = DType::F32, .shape = {1, 1, 3, 32}}};
  if (const Status read = hit->read(buffers); !read) {
    return fail(read.error());
  }
  std::cout << "restored " << hit->tokens() << " tokens\n";
  return std::equal(restored.begin(), restored.end(), rows.begin()) ? 0 : 1;
}
