#include "remote/s3/signature.h"

#include <fmt/core.h>
#include <openssl/hmac.h>

#include <array>
#include <map>
#include <new>

#include "util/sha256.h"
#include "util/text.h"
#include "util/text_file.h"

namespace statecache::s3 {
namespace {

std::string hash(std::string_view text) {
  const auto digest = util::Sha256().raw(util::as_bytes(text)).finish();
  return {digest.begin(), digest.end()};
}

std::string hmac(std::string_view key, std::string_view text) {
  std::array<uint8_t, 32> code{};
  // With the built-in provider, it fails only for want of memory.
  if (::HMAC(::EVP_sha256(), key.data(), static_cast<int>(key.size()),
             reinterpret_cast<const uint8_t*>(text.data()), text.size(), code.data(), nullptr) == nullptr) {
    throw std::bad_alloc();
  }
  return {code.begin(), code.end()};
}

std::string hex(std::string_view bytes) {
  return util::to_hex(util::as_bytes(bytes));
}

std::string timestamp(std::time_t time) {
  std::tm fields{};
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%Y%m%dT%H%M%SZ", ::gmtime_r(&time, &fields))};
}

}  // namespace

void sign(Request& request, const Signing& signing, const Credentials& credentials) {
  const std::string now = timestamp(signing.time);
  request.headers.push_back(fmt::format("Host: {}", signing.authority));
  request.headers.push_back(fmt::format("x-amz-content-sha256: {}", signing.payload_hash));
  request.headers.push_back("x-amz-date: " + now);
  if (!credentials.session_token.empty()) {
    request.headers.push_back("x-amz-security-token: " + credentials.session_token);
  }

  std::map<std::string, std::string_view> by_name;
  for (const std::string_view header : request.headers) {
    const size_t colon = header.find(':');
    by_name[util::to_lower(header.substr(0, colon))] = util::trim(header.substr(colon + 1));
  }
  std::string names;
  std::string headers;
  for (const auto& [name, value] : by_name) {
    names += (names.empty() ? "" : ";") + name;
    headers += fmt::format("{}:{}\n", name, value);
  }
  const size_t mark = request.target.find('?');
  const std::string canonical = fmt::format(
      "{}\n{}\n{}\n{}\n{}\n{}", name_of(request.method), request.target.substr(0, mark),
      mark == std::string::npos ? "" : request.target.substr(mark + 1), headers, names, signing.payload_hash);

  const std::string day = now.substr(0, 8);
  const std::string scope = fmt::format("{}/{}/s3/aws4_request", day, signing.region);
  const std::string key =
      hmac(hmac(hmac(hmac("AWS4" + credentials.secret_key, day), signing.region), "s3"), "aws4_request");
  const std::string summary = fmt::format("AWS4-HMAC-SHA256\n{}\n{}\n{}", now, scope, hex(hash(canonical)));
  request.headers.push_back(
      fmt::format("Authorization: AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={}",
                  credentials.access_key, scope, names, hex(hmac(key, summary))));
}

}  // namespace statecache::s3
