#include "daemon/config/namespace_config.h"

#include <fmt/format.h>
#include <grp.h>
#include <pwd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "manifest/enum_names.h"
#include "protocol/address.h"
#include "protocol/credential_file.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::daemon {
namespace {

enum class Key { Quota, Reserved, Read, Write, TimeToLive };
constexpr auto kKeyWords = model::words("quota", "reserved", "read", "write", "time_to_live");

// With getpwnam_r() or getgrnam_r().
template <class Record, class Id>
Status add_id(std::string_view what, const std::string& name,
              int (*find)(const char*, Record*, char*, size_t, Record**), Id Record::*id,
              std::vector<Id>& ids) {
  if (const auto number = util::parse_count(name, 0, UINT32_MAX - 1)) {
    ids.push_back(static_cast<Id>(*number));
    return {};
  }
  Record record{};
  Record* found = nullptr;
  std::vector<char> buffer(1 << 20);
  find(name.c_str(), &record, buffer.data(), buffer.size(), &found);
  if (found == nullptr) {
    return util::invalid("there is no {} {}", what, util::quote(name));
  }
  ids.push_back(record.*id);
  return {};
}

// An empty file is no error, since a reload that failed on it would keep the last token valid.
Status add_tokens(const std::string& path, Grantees& grantees) {
  SC_ASSIGN(const std::vector<std::string> lines, util::read_lines(path, kMaxConfigBytes));
  for (size_t i = 0; i < lines.size(); ++i) {
    const std::string_view token = util::trim(lines[i]);
    // As for a client. Otherwise a token that was commented out would stay valid, with a # before it.
    if (token.empty() || token.front() == '#') {
      continue;
    }
    if (token.size() < kMinTokenBytes || token.size() > kMaxTokenBytes ||
        !std::ranges::all_of(token, [](unsigned char c) { return c > ' ' && c <= '~'; })) {
      return util::invalid("{}, line {}: expected a token of {} to {} ASCII characters without spaces",
                           util::printable(path), i + 1, kMinTokenBytes, kMaxTokenBytes);
    }
    // Taken as a part of the token, it would lock its client out without a word.
    if (token.back() == ',' || token.back() == ';') {
      return util::invalid("{}, line {}: remove the '{}' after the token; each has a line of its own",
                           util::printable(path), i + 1, token.back());
    }
    if (grantees.token_digests.size() == kMaxGrantTokens) {
      return util::invalid("the list has more than the limit of {} tokens", kMaxGrantTokens);
    }
    grantees.token_digests.push_back(digest_of_token(token));
  }
  return {};
}

Result<std::string> credential_path(const std::string& name) {
  const std::string directory = protocol::environment("CREDENTIALS_DIRECTORY");
  if (name.find('/') != std::string::npos) {
    return util::invalid("a credential's name has no slash; for a path, use token-file:");
  }
  if (directory.empty()) {
    return util::invalid("CREDENTIALS_DIRECTORY isn't set; under systemd, LoadCredential= sets it");
  }
  return directory + "/" + name;
}

Status add_item(const std::string& file, std::string_view item, Grantees& grantees) {
  const size_t colon = item.find(':');
  std::string kind = util::to_lower(util::trim(item.substr(0, colon)));
  std::ranges::replace(kind, '_', '-');
  std::string name(colon == std::string_view::npos ? "" : util::trim(item.substr(colon + 1)));
  if (name.empty() || name.find('\0') != std::string::npos) {
    kind.clear();
  }
  if (kind == "user") {
    SC_TRY(add_id(kind, name, ::getpwnam_r, &passwd::pw_uid, grantees.users));
  } else if (kind == "group") {
    SC_TRY(add_id(kind, name, ::getgrnam_r, &group::gr_gid, grantees.groups));
  } else if (kind == "token-file") {
    SC_TRY(protocol::check_is_no_token(name, path_in_file(file, name)));
    name = path_in_file(file, name);
    SC_TRY(add_tokens(name, grantees));
  } else if (kind == "credential") {
    SC_ASSIGN(const std::string path, credential_path(name));
    SC_TRY(protocol::check_is_no_token(name, path));
    SC_TRY(add_tokens(path, grantees));
  } else {
    return util::invalid("expected user:NAME, group:NAME, token-file:PATH or credential:NAME");
  }
  grantees.items.push_back(kind + ":" + name);
  return {};
}

Status apply_grants(const std::string& file, const ConfigLine& line, Grantees& grantees) {
  const std::span<const ConfigLine> items = line.is_list ? std::span(line.children) : std::span(&line, 1);
  if (items.size() > kMaxGrantItems) {
    return util::invalid("the list has {} items, and the limit is {}", items.size(), kMaxGrantItems);
  }
  for (size_t i = 0; i < items.size(); ++i) {
    if (const Status added = add_item(file, items[i].value.value_or(""), grantees); !added) {
      return util::invalid("item {}: {}", i + 1, added.error().message);
    }
  }
  return {};
}

Status apply_size(const ConfigLine& line, uint64_t& bytes) {
  if (!line.value) {
    return util::invalid("expected a size, such as \"20G\"");
  }
  SC_ASSIGN(bytes, util::parse_size(*line.value));
  return {};
}

Status apply_key(const std::string& file, Key key, const ConfigLine& line, store::NamespaceSettings& own,
                 Grants& grants) {
  if (key == Key::Read || key == Key::Write) {
    return apply_grants(file, line, key == Key::Read ? grants.read : grants.write);
  }
  if (key == Key::TimeToLive) {
    const std::string text = line.value.value_or("");
    SC_ASSIGN(own.time_to_live,
              line.value && is_off(text) ? std::chrono::milliseconds(0) : util::parse_duration(text));
    return {};
  }
  if (line.value && is_off(*line.value)) {
    return {};
  }
  return apply_size(line, key == Key::Quota ? own.quota_bytes.emplace() : own.reserved_bytes);
}

Status apply_namespace(const std::string& file, const ConfigLine& table, Config& config) {
  const auto mistake = [&](const ConfigLine& line, std::string_view text) {
    return util::invalid("{}: namespace {}: {}", line.number, util::quote(table.key), text);
  };
  if (const Status valid = model::validate_name(table.key); !valid) {
    return mistake(table, valid.error().message);
  }
  if (!table.is_table) {
    return mistake(table, "expected a table, as in [namespaces.NAME]");
  }
  if (config.grants.contains(table.key)) {
    return mistake(table, "it has two tables");
  }
  if (config.grants.size() == kMaxNamespaces) {
    return mistake(table, fmt::format("there are more than the limit of {} namespaces", kMaxNamespaces));
  }
  Grants& grants = config.grants[table.key];
  store::NamespaceSettings& own = config.store.namespaces[table.key];
  std::set<size_t> seen;
  for (const ConfigLine& line : table.children) {
    const auto key = model::find_word("key", line.key, kKeyWords);
    if (!key) {
      return mistake(line, find_setting(line.key)
                               ? fmt::format("{} must stand above the first table", util::quote(line.key))
                               : key.error().message);
    }
    const Status applied = seen.insert(*key).second
                               ? apply_key(file, static_cast<Key>(*key), line, own, grants)
                               : util::invalid("it is set twice");
    if (!applied) {
      return mistake(line, fmt::format("{}: {}", kKeyWords[*key], applied.error().message));
    }
  }
  if (own.quota_bytes && own.reserved_bytes > *own.quota_bytes) {
    return mistake(
        table, fmt::format("reserved is {}, more than its quota of {}", util::exact_size(own.reserved_bytes),
                           util::exact_size(*own.quota_bytes)));
  }
  return {};
}

// JSON's strings, and lists of them, are TOML's too.
std::string as_toml(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

Status apply_namespaces(const std::string& file, const ConfigLine& table, Config& config) {
  // Read as "no namespaces", an empty table would let everyone in.
  if (!table.is_table || table.children.empty()) {
    return util::invalid("{}: expected a table for each namespace, as in [namespaces.NAME]", table.number);
  }
  for (const ConfigLine& child : table.children) {
    SC_TRY(apply_namespace(file, child, config));
  }
  return {};
}

std::string print_namespaces(const Config& config) {
  std::string text;
  for (const auto& [name, own] : config.store.namespaces) {
    text += fmt::format("\n[namespaces.{}]\nquota = \"{}\"\nreserved = \"{}\"\n", as_toml(name),
                        own.quota_bytes ? util::exact_size(*own.quota_bytes) : "none",
                        util::exact_size(own.reserved_bytes));
    if (const auto life = own.time_to_live) {
      text +=
          fmt::format("time_to_live = \"{}\"\n", life->count() == 0 ? "never" : util::exact_duration(*life));
    }
    const Grants& grants = config.grants.at(name);
    for (const auto& [key, grantees] : {std::pair("read", &grants.read), {"write", &grants.write}}) {
      text += fmt::format("{} = {}  # tokens: {}\n", key, as_toml(grantees->items),
                          grantees->token_digests.size());
    }
  }
  return text;
}

}  // namespace statecache::daemon
