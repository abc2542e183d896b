// Renders a program's man page and shell completions. Each function returns a whole file, and is safe to call
// from any thread.
#pragma once

#include <string>
#include <string_view>

#include "packaging/help/program.h"

namespace statecache::help {

std::string man_page(const Program& program, std::string_view version);

// It works without the bash-completion package.
std::string bash_completion(const Program& program);
std::string zsh_completion(const Program& program);
std::string fish_completion(const Program& program);

}  // namespace statecache::help
