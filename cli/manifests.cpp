#include "cli/manifests.h"

#include <unistd.h>

#include <set>
#include <variant>

#include "cli/admin.h"
#include "cli/files.h"
#include "cli/request.h"
#include "cli/table.h"
#include "manifest/limits.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

constexpr size_t kMaxStored = 64;
constexpr size_t kMaxListed = 4;
constexpr std::string_view kHexDigits = "0123456789abcdefABCDEF";

// A manifest, or what the daemon knows one by.
using Named = std::variant<Manifest, std::string>;

// The ids that start the rows of the table of `manifests`.
std::set<std::string> ids_in_table(std::string_view text) {
  std::set<std::string> ids;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find_first_of("\r\n", begin), text.size());
    const std::string_view line = text.substr(begin, end - begin);
    const std::string id = short_id(line);
    if (line.find_first_not_of(kHexDigits) == id.size() && line.substr(id.size()).starts_with("  ")) {
      ids.insert(id);
    }
  }
  return ids;
}

Result<Named> read_text(std::string_view text) {
  auto manifest = Manifest::parse(text);
  if (manifest) {
    return Named(*std::move(manifest));
  }
  std::set<std::string> ids = ids_in_table(text);
  if (const auto answer = Answer::parse(text)) {
    if (!(*answer)["manifest"].is_null()) {
      SC_ASSIGN(Manifest whole, Manifest::parse((*answer)["manifest"].json()));
      return Named(std::move(whole));
    }
    for (const Answer& row : (*answer)["manifests"].items()) {
      ids.insert(row["id"].text());
    }
  }
  if (ids.size() > 1) {
    return util::invalid("it lists {} manifests; give the id of one, such as {}", ids.size(),
                         short_id(*ids.begin()));
  }
  return ids.empty() ? Result<Named>(manifest.error()) : Named(*ids.begin());
}

Result<Named> read_name(const std::string& name) {
  if (name != "-" && !name.ends_with(".json") && ::access(name.c_str(), F_OK) != 0) {
    return ids_in_table(name).empty() ? Named(name) : read_text(name);
  }
  // UTF-16 takes up to twice the bytes.
  SC_ASSIGN(const std::string content, read_small_file(name, 2 * model::kMaxManifestBytes));
  const auto text = util::decode_text(content);
  auto named = text ? read_text(*text) : text.error();
  return named ? std::move(named) : in_file(name, named.error());
}

}  // namespace

Result<Manifest> stored_manifest(const Arguments& arguments, const std::string& id_or_label) {
  SC_ASSIGN(const Answer answer, ask(arguments, "manifests" + admin_word(id_or_label), kIndexWait));
  return Manifest::parse(answer["manifest"].json());
}

Result<Manifest> find_manifest(const Arguments& arguments, const std::string& name) {
  SC_ASSIGN(const Named named, read_name(name));
  if (const Manifest* manifest = std::get_if<Manifest>(&named)) {
    return *manifest;
  }
  const auto& word = std::get<std::string>(named);
  auto stored = stored_manifest(arguments, word);
  if (!stored && word.find_first_not_of(kHexDigits) != std::string::npos) {
    return util::invalid("there is no file '{}', and {}", util::printable(name), stored.error().message);
  }
  return stored;
}

Result<std::vector<Manifest>> stored_manifests(const Arguments& arguments) {
  SC_ASSIGN(const Answer listed, ask(arguments, "manifests"));
  std::vector<Manifest> all;
  for (const Answer& row : listed["manifests"].items()) {
    if (row["namespace"].text() != namespace_of(arguments) || all.size() == kMaxStored) {
      continue;
    }
    // It may have been evicted since it was listed.
    if (auto manifest = stored_manifest(arguments, row["id"].text())) {
      all.push_back(*std::move(manifest));
    }
  }
  return all;
}

Error ambiguous_manifests(std::span<const Manifest> manifests) {
  std::string names;
  for (const Manifest& manifest : manifests.first(std::min(manifests.size(), kMaxListed))) {
    names += fmt::format(
        "{}{} ({})", names.empty() ? "" : ", ", short_id(to_hex(manifest.id())),
        cut(util::printable(manifest.label().empty() ? manifest.identity().weights : manifest.label()), 40));
  }
  return util::invalid("{} manifests could apply, so choose one with --manifest: {}{}", manifests.size(),
                       names, manifests.size() > kMaxListed ? " and more" : "");
}

Result<Manifest> choose_manifest(const Arguments& arguments) {
  if (arguments.has(kManifestFlag.name)) {
    return find_manifest(arguments, arguments.text(kManifestFlag.name));
  }
  return only_manifest(stored_manifests(arguments));
}

Result<Manifest> only_manifest(const Result<std::vector<Manifest>>& stored) {
  if (!stored || stored->empty()) {
    return util::invalid("--manifest is required, since {}",
                         stored ? "the namespace holds no manifest"
                                : "the stored manifests couldn't be listed: " + stored.error().message);
  }
  return stored->size() == 1 ? Result<Manifest>(stored->front()) : ambiguous_manifests(*stored);
}

Result<std::string> admin_filter(const Arguments& arguments) {
  std::string words = admin_flags(arguments, {"--namespace"});
  if (arguments.has(kManifestFilterFlag.name)) {
    SC_ASSIGN(const Named named, read_name(arguments.text(kManifestFilterFlag.name)));
    const Manifest* manifest = std::get_if<Manifest>(&named);
    words += admin_word("--manifest=" +
                        (manifest != nullptr ? to_hex(manifest->id()) : std::get<std::string>(named)));
  }
  return words;
}

}  // namespace statecache::cli
