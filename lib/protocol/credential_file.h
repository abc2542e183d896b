// Reads the files that hold tokens, keys and certificates. No error shows their content.
#pragma once

#include <string>
#include <string_view>

#include "statecache/error.h"

namespace statecache::protocol {

// A regular file's text, as UTF-8. `what` names it in errors, such as "the token file".
Result<std::string> read_credential_file(std::string_view what, const std::string& path, size_t max_bytes);

// Fails if there is no file at `path` and `name` looks like a token, so that no later error prints a token
// that was given in place of its file's name.
Status check_is_no_token(std::string_view name, const std::string& path);

// The first line that is neither blank nor a # comment, without the space around it.
Result<std::string> read_token(const std::string& path);

}  // namespace statecache::protocol
