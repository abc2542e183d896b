#include "remote/s3/xml.h"

#include <expat.h>

#include <ctime>
#include <functional>
#include <memory>
#include <utility>

#include "util/fail.h"
#include "util/units.h"

namespace statecache::s3 {
namespace {

// Given the path of each element that ends, such as "/Error/Code", and its text.
using Visitor = std::function<void(std::string_view path, std::string text)>;

bool visit_elements(std::string_view xml, const Visitor& visit) {
  struct Walk {
    const Visitor& visit;
    std::string path;
    std::string text;
  } walk{visit};
  const std::unique_ptr<XML_ParserStruct, void (*)(XML_Parser)> parser(XML_ParserCreate(nullptr),
                                                                       XML_ParserFree);
  if (!parser) {
    return false;
  }
  XML_SetUserData(parser.get(), &walk);
  XML_SetElementHandler(
      parser.get(),
      [](void* data, const char* name, const char**) {
        auto& self = *static_cast<Walk*>(data);
        self.path.append("/").append(name);
        self.text.clear();
      },
      [](void* data, const char*) {
        auto& self = *static_cast<Walk*>(data);
        self.visit(self.path, std::exchange(self.text, {}));
        self.path.resize(self.path.rfind('/'));
      });
  XML_SetCharacterDataHandler(parser.get(), [](void* data, const char* text, int bytes) {
    static_cast<Walk*>(data)->text.append(text, bytes);
  });
  return XML_Parse(parser.get(), xml.data(), static_cast<int>(xml.size()), 1) == XML_STATUS_OK;
}

// Visits a listing's elements, by their paths within `root`, and gives false if it is malformed. `visit` sets
// `next`, which is left empty on the last page.
bool visit_listing(std::string_view xml, std::string_view root, std::string& next, const Visitor& visit) {
  bool is_listing = false;
  bool is_truncated = false;
  const bool is_xml = visit_elements(xml, [&](std::string_view path, std::string text) {
    if (!path.starts_with(root)) {
      return;
    }
    path.remove_prefix(root.size());
    if (path.empty()) {
      is_listing = true;
    } else if (path == "/IsTruncated") {
      is_truncated = text == "true";
    } else {
      visit(path, std::move(text));
    }
  });
  if (!is_truncated) {
    next.clear();
  }
  return is_xml && is_listing && (!is_truncated || !next.empty());
}

}  // namespace

Result<Page> parse_page(std::string_view xml) {
  Page page;
  Object object;
  bool is_valid = true;
  const auto visit = [&](std::string_view path, std::string text) {
    if (path == "/NextContinuationToken") {
      page.next = std::move(text);
    } else if (path == "/Contents/Key") {
      object.key = std::move(text);
    } else if (path == "/Contents/Size") {
      const auto bytes = util::parse_count(text, 0, uint64_t{1} << 50);
      is_valid &= bytes.has_value();
      object.bytes = bytes ? *bytes : 0;
    } else if (path == "/Contents/LastModified") {
      std::tm time{};
      is_valid &= ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time) != nullptr;
      object.modified_s = ::timegm(&time);
    } else if (path == "/Contents") {
      page.objects.push_back(std::exchange(object, {}));
    }
  };
  if (!visit_listing(xml, "/ListBucketResult", page.next, visit) || !is_valid) {
    return util::fail(ErrorCode::Protocol, "the server's listing is malformed");
  }
  return page;
}

Result<VersionPage> parse_version_page(std::string_view xml) {
  VersionPage page;
  ObjectVersion version;
  bool is_valid = true;
  bool says_if_latest = false;
  const auto visit = [&](std::string_view path, std::string text) {
    if (path == "/NextKeyMarker") {
      page.next_key = std::move(text);
    } else if (path == "/NextVersionIdMarker") {
      page.next_id = std::move(text);
    } else if (path == "/Version/Key" || path == "/DeleteMarker/Key") {
      version.key = std::move(text);
    } else if (path == "/Version/VersionId" || path == "/DeleteMarker/VersionId") {
      version.id = std::move(text);
    } else if (path == "/Version/IsLatest" || path == "/DeleteMarker/IsLatest") {
      version.is_latest = text == "true";
      says_if_latest = true;
    } else if (path == "/Version" || path == "/DeleteMarker") {
      is_valid &= std::exchange(says_if_latest, false);
      version.is_delete_marker = path == "/DeleteMarker";
      page.versions.push_back(std::exchange(version, {}));
    }
  };
  if (!visit_listing(xml, "/ListVersionsResult", page.next_key, visit) || !is_valid) {
    return util::fail(ErrorCode::Protocol, "the server's listing of versions is malformed");
  }
  return page;
}

std::map<std::string, std::string> parse_role_credentials(std::string_view xml) {
  std::map<std::string, std::string> fields;
  const bool is_xml = visit_elements(xml, [&](std::string_view path, std::string text) {
    constexpr std::string_view kParent =
        "/AssumeRoleWithWebIdentityResponse/AssumeRoleWithWebIdentityResult/Credentials/";
    if (path.starts_with(kParent)) {
      fields[std::string(path.substr(kParent.size()))] = std::move(text);
    }
  });
  if (!is_xml) {
    fields.clear();
  }
  return fields;
}

std::string parse_error_code(std::string_view xml) {
  std::string code;
  visit_elements(xml, [&](std::string_view path, std::string text) {
    if (path == "/Error/Code" || path == "/ErrorResponse/Error/Code") {
      code = std::move(text);
    }
  });
  return code;
}

}  // namespace statecache::s3
